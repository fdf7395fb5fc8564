#include "runtime/gguf/loader.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

namespace opkiln::runtime {

using at::Tensor;

namespace {

Tensor joined(const std::vector<Tensor>& parts, Rows order, at::Device device) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.size(0);
  Tensor all = at::empty({rows, parts[0].size(1)}, at::dtype(at::kByte).device(device));
  int64_t start = 0;
  for (const Tensor& part : parts) {
    const Tensor place = order == Rows::kStacked ? all.narrow(0, start, part.size(0))
                                                 : all.slice(0, start, rows, std::ssize(parts));
    place.copy_(part);
    start += order == Rows::kStacked ? part.size(0) : 1;
  }
  return all;
}

}  // namespace

Weight Loader::add(Recipe recipe) {
  recipes.push_back(std::move(recipe));
  return {static_cast<int>(recipes.size()) - 1};
}

Weight Loader::packed(const std::string& name, const std::vector<StoredTensor>& matrices,
                      Rows order) {
  std::vector<std::string> sources;
  sources.reserve(matrices.size());
  for (const StoredTensor& matrix : matrices) sources.push_back(matrix.name);
  const auto make = [=](const gguf::File& file, at::TensorOptions like) {
    std::vector<Tensor> parts;
    parts.reserve(sources.size());
    for (const std::string& source : sources) parts.push_back(file.packed(source));
    if (parts.size() > 1) return joined(parts, order, like.device());
    return order == Rows::kStacked ? parts[0].to(like.device())
                                   : joined(parts[0].chunk(2), order, like.device());
  };
  return add({name, matrices[0].type, make, sources, order});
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
