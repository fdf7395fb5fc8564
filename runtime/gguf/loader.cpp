#include "runtime/gguf/loader.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

namespace opkiln::runtime {

using at::Tensor;

Weight Loader::add(Recipe recipe) {
  recipes.push_back(std::move(recipe));
  return {static_cast<int>(recipes.size()) - 1};
}

Weight Loader::packed(const std::string& name, const std::vector<StoredTensor>& matrices,
                      Rows order) {
  return add({name, matrices[0].type, [=](const gguf::File& file, at::TensorOptions like) {
                const Tensor first = file.packed(matrices[0].name);
                if (matrices.size() == 1) {
                  const Tensor whole = first.to(like.device());
                  return order == Rows::kStacked
                             ? whole
                             : at::stack(whole.chunk(2), 1).flatten(0, 1).detach();
                }
                int64_t rows = 0;
                for (const StoredTensor& matrix : matrices) rows += matrix.shape[0];
                Tensor all = at::empty({rows, first.size(1)}, like.dtype(at::kByte));
                int64_t start = 0;
                for (const StoredTensor& matrix : matrices) {
                  const Tensor part = order == Rows::kStacked
                                          ? all.narrow(0, start, matrix.shape[0])
                                          : all.slice(0, start, rows, std::ssize(matrices));
                  part.copy_(file.packed(matrix.name));
                  start += order == Rows::kStacked ? matrix.shape[0] : 1;
                }
                return all;
              }});
}

Weight Loader::bias(const std::string& name, const std::vector<StoredTensor>& parts) {
  return add({name, Recipe::kDense, [=](const gguf::File& file, at::TensorOptions like) {
                std::vector<Tensor> values;
                values.reserve(parts.size());
                for (const StoredTensor& part : parts) values.push_back(file.dense(part.name));
                return at::cat(values).to(like);
              }});
}

Weight Loader::norm(const std::string& name, const std::string& stored, int64_t width) {
  settings.use(stored, {width});
  return add({name, Recipe::kDense, [=](const gguf::File& file, at::TensorOptions like) {
                // Files hold these in float32, though most were trained in bfloat16. A product is
                // quicker with a norm of x's own dtype.
                const Tensor values = file.dense(stored);
                const Tensor narrow = values.to(like.dtype());
                return (narrow.to(at::kFloat).equal(values) ? narrow : values).to(like.device());
              }});
}

Weight Loader::floats(const std::string& name, const std::string& stored, at::IntArrayRef shape) {
  settings.use(stored, shape);
  return computed(name, [=](const gguf::File& file) { return file.dense(stored); });
}

CachePlace Loader::cache(CacheShape shape) {
  caches.push_back(shape);
  return {static_cast<int>(caches.size()) - 1};
}

StatePlace Loader::state(Shape shape) {
  states.push_back(std::move(shape));
  return {static_cast<int>(states.size()) - 1};
}

Weight Loader::computed(const std::string& name, std::function<Tensor(const gguf::File&)> make) {
  return add({name, Recipe::kDense,
              [make = std::move(make)](const gguf::File& file, at::TensorOptions like) {
                return make(file).to(like.device());
              }});
}

}  // namespace opkiln::runtime
