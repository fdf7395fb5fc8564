// Products with packed weights, and the LoRA updates beside them.
#pragma once

#include <span>

#include "runtime/layers/pass.h"

namespace opkiln::runtime {

struct RmsNorm {
  at::Tensor operator()(const Pass& pass, const at::Tensor& x) const;

  Weight weight;
  double epsilon = 0;
};

// activation(gate) * up, for the activations of gguf_gated_linear.
at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& up, std::string_view activation);

// A layer's tensor as the file names it, and as a state dict does.
inline std::string stored_name(int layer, std::string_view name) {
  return join("blk.", layer, '.', name);
}
inline std::string weight_name(int layer, std::string_view name) {
  return join("layers.", layer, '.', name);
}

inline RmsNorm load_norm(Loader& loader, int layer, const std::string& name, int64_t width,
                         double epsilon) {
  return {loader.norm(weight_name(layer, name), stored_name(layer, name + ".weight"), width),
          epsilon};
}

// The file's tensors `name`.weight and, if it has them, `name`.bias and `name`.scale.
struct Matrix {
  Matrix(Loader& loader, const std::string& name, int64_t rows, int64_t columns);
  explicit Matrix(StoredTensor weight) : weight(std::move(weight)) {}

  bool joins(const Matrix& other) const {
    return weight.type == other.weight.type && bias.has_value() == other.bias.has_value();
  }

  StoredTensor weight;
  std::optional<StoredTensor> bias;
  // A factor for the whole weight. Without a name it is 1, for a matrix beside one that has it.
  std::optional<std::string> scale;
};

// For products that one operator takes together.
void share_scales(std::span<Matrix> matrices);

// One of several matrices of one input, which a file may hold apart or merged.
struct MatrixPart {
  std::string name;
  int64_t rows;
  HeadOrder order;
};

std::vector<Matrix> load_parts(Loader& loader, const std::string& merged_name,
                               std::span<const MatrixPart> parts, int64_t columns);

// Matrices that join, as one weight.
struct Product {
  Product(Loader& loader, const std::string& name, const std::vector<Matrix>& matrices,
          Rows order = Rows::kStacked);
  Product(Weight weight, int64_t type) : weight(weight), type(type) {}

  Weight weight;
  int64_t type;
  Weight bias;
  Weight scale;
};

// A place where adapters may add to a product's result.
class LoraSite {
 public:
  LoraSite(Loader& loader, const std::vector<Matrix>& matrices, Rows order = Rows::kStacked);
  // For a matrix whose input and result are float32.
  LoraSite(Loader& loader, const std::string& name, int64_t rows, int64_t columns);

  bool is_used(const Pass& pass) const;
  // y and the updates for x, or for its norm. With `gated`, SwiGLU of their sum.
  at::Tensor add(const Pass& pass, const at::Tensor& y, const at::Tensor& x,
                 const RmsNorm& norm = {}, bool gated = false) const;

 private:
  int site_;
};

class Linear {
 public:
  Linear(Loader& loader, const std::string& name, const Matrix& matrix)
      : product_(loader, name, {matrix}), lora_(loader, {matrix}) {}
  Linear(Product product, LoraSite lora) : product_(product), lora_(lora) {}

  at::Tensor operator()(const Pass& pass, const at::Tensor& x,
                        const at::Tensor& residual = {}) const;
  // The end of a branch: the residual, plus the result or, if `norm` has a weight, its norm.
  at::Tensor operator()(const Pass& pass, const at::Tensor& x, const RmsNorm& norm,
                        const at::Tensor& residual) const;

  const Product& product() const { return product_; }
  const LoraSite& lora() const { return lora_; }

 private:
  Product product_;
  LoraSite lora_;
};

// The products of one normalized input, side by side.
class NormedLinear {
 public:
  NormedLinear(RmsNorm norm, std::vector<Product> products, LoraSite lora)
      : norm_(norm), products_(std::move(products)), lora_(lora) {}
  // Neighbours that join become one product. An adapter may name the parts, however they are held.
  NormedLinear(Loader& loader, RmsNorm norm, const std::string& name, std::vector<Matrix> matrices,
               std::span<const MatrixPart> parts);

  // With an activation, the gated result of one product whose rows are gate and up in turn.
  at::Tensor operator()(const Pass& pass, const at::Tensor& x,
                        std::string_view activation = {}) const;

  const std::vector<Product>& products() const { return products_; }
  const LoraSite& lora() const { return lora_; }

 private:
  RmsNorm norm_;
  std::vector<Product> products_;
  LoraSite lora_;
};

}  // namespace opkiln::runtime
