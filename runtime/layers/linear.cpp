#include "runtime/layers/linear.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <opkiln/elementwise.h>
#include <opkiln/gguf.h>
#include <opkiln/lora.h>
#include <opkiln/norm.h>

#include <algorithm>

namespace opkiln::runtime {

using at::Tensor;

Tensor RmsNorm::operator()(const Pass& pass, const Tensor& x) const {
  return rms_norm(x, pass[weight], epsilon);
}

Tensor apply_gate(const Tensor& gate, const Tensor& up, std::string_view activation) {
  if (activation == "silu") return silu_mul(gate, up);
  if (activation == "gelu_tanh") return vector_mul(gelu_forward(gate, "tanh"), up);
  const Tensor clamped = gate.to(at::kFloat).clamp_max(7);
  const Tensor linear = up.to(at::kFloat).clamp(-7, 7).add(1);
  return clamped.mul(sigmoid_forward(clamped.mul(1.702))).mul(linear).to(gate.dtype());
}

Matrix::Matrix(Loader& loader, const std::string& name, int64_t rows, int64_t columns)
    : weight(loader.settings.use(name + ".weight", {rows, columns})) {
  if (loader.settings.has_tensor(name + ".bias"))
    bias = loader.settings.use(name + ".bias", {rows});
  if (loader.settings.has_tensor(name + ".scale"))
    scale = loader.settings.use(name + ".scale", {1}).name;
  // It is for quantizing activations, which stay in 16 bits here.
  loader.settings.ignore_tensors(name + ".input_scale");
}

void share_scales(std::span<Matrix> matrices) {
  if (std::ranges::none_of(matrices, [](const Matrix& matrix) { return matrix.scale.has_value(); }))
    return;
  for (Matrix& matrix : matrices) matrix.scale = matrix.scale.value_or("");
}

std::vector<Matrix> load_parts(Loader& loader, const std::string& merged_name,
                               std::span<const MatrixPart> parts, int64_t columns) {
  std::vector<Matrix> matrices;
  if (loader.settings.has_tensor(merged_name + ".weight")) {
    int64_t rows = 0;
    for (const MatrixPart& part : parts) rows += part.rows;
    matrices.emplace_back(loader, merged_name, rows, columns);
  } else {
    for (const MatrixPart& part : parts)
      matrices.emplace_back(loader, part.name, part.rows, columns);
  }
  return matrices;
}

Product::Product(Loader& loader, const std::string& name, const std::vector<Matrix>& matrices,
                 Rows order)
    : type(matrices[0].weight.type) {
  std::vector<StoredTensor> weights;
  std::vector<StoredTensor> biases;
  for (const Matrix& matrix : matrices) {
    weights.push_back(matrix.weight);
    if (matrix.bias) biases.push_back(*matrix.bias);
  }
  weight = loader.packed(name + ".weight", weights, order);
  if (!biases.empty()) bias = loader.bias(name + ".bias", biases);
  if (!matrices[0].scale) return;
  scale = loader.computed(name + ".scale", [=](const gguf::File& file) {
    std::vector<Tensor> factors;
    for (const Matrix& matrix : matrices) {
      const std::string stored = matrix.scale.value_or("");
      factors.push_back((stored.empty() ? at::ones({1}, at::kFloat) : file.dense(stored))
                            .expand({matrix.weight.shape[0]}));
    }
    return order == Rows::kStacked ? at::cat(factors) : at::stack(factors, 1).flatten().clone();
  });
}

LoraSite::LoraSite(Loader& loader, const std::vector<Matrix>& matrices, Rows order)
    : site_(loader.lora_sites++) {
  int64_t rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.weight.shape[0];
  const bool has_halves = order == Rows::kInterleaved && matrices.size() == 1;
  int64_t first = 0;
  for (const Matrix& matrix : matrices) {
    const std::vector<int64_t>& shape = matrix.weight.shape;
    loader.lora_targets[matrix.weight.name] = {
        .site = site_,
        .site_rows = rows,
        .first_row = first,
        .row_step = order == Rows::kStacked ? 1 : std::ssize(matrices),
        .rows = shape[0],
        .columns = shape[1],
        .loaded_order = has_halves ? HeadOrder{.outer = 2, .inner = rows / 2} : HeadOrder()};
    first += order == Rows::kStacked ? shape[0] : 1;
  }
}

LoraSite::LoraSite(Loader& loader, const std::string& name, int64_t rows, int64_t columns)
    : site_(loader.lora_sites++) {
  loader.lora_targets[name] = {.site = site_,
                               .site_rows = rows,
                               .row_step = 1,
                               .rows = rows,
                               .columns = columns,
                               .is_float32 = true};
}

bool LoraSite::is_used(const Pass& pass) const {
  return std::ranges::any_of(pass.lora.adapters,
                             [&](const auto* factors) { return (*factors)[site_].a.size(0) > 0; });
}

Tensor LoraSite::add(const Pass& pass, const Tensor& y, const Tensor& x, const RmsNorm& norm,
                     bool gated) const {
  if (!is_used(pass)) return y;
  std::vector<Tensor> a;
  std::vector<Tensor> b;
  for (const auto* factors : pass.lora.adapters) {
    a.push_back((*factors)[site_].a);
    b.push_back((*factors)[site_].b);
  }
  return lora_add(y, x, a, b, pass.lora.ids, norm.weight ? pass[norm.weight] : Tensor(),
                  norm.epsilon, gated);
}

Tensor Linear::operator()(const Pass& pass, const Tensor& x, const Tensor& residual) const {
  const Tensor bias = product_.bias ? pass[product_.bias].to(pass.dtype) : Tensor();
  const Tensor scale = product_.scale ? pass[product_.scale] : Tensor();
  return lora_.add(pass,
                   gguf_linear(x, pass[product_.weight], product_.type, if_defined(bias),
                               if_defined(scale), if_defined(residual)),
                   x);
}

Tensor Linear::operator()(const Pass& pass, const Tensor& x, const RmsNorm& norm,
                          const Tensor& residual) const {
  if (!norm.weight) return (*this)(pass, x, residual);
  const Tensor branch = (*this)(pass, x);
  return residual.defined() ? rms_norm_add(branch, residual, pass[norm.weight], norm.epsilon)
                            : norm(pass, branch);
}

NormedLinear::NormedLinear(Loader& loader, RmsNorm norm, const std::string& name,
                           std::vector<Matrix> matrices, std::span<const MatrixPart> parts)
    : norm_(norm), lora_(loader, matrices) {
  share_scales(matrices);
  for (auto first = matrices.begin(); first != matrices.end();) {
    const auto end =
        std::find_if_not(first, matrices.end(), [&](const Matrix& m) { return m.joins(*first); });
    products_.emplace_back(loader, join(name, ".products.", products_.size()),
                           std::vector(first, end));
    first = end;
  }
  LoraTarget target = loader.lora_targets.at(matrices[0].weight.name);
  for (const MatrixPart& part : parts) {
    target.rows = part.rows;
    target.row_order = part.order;
    loader.lora_targets[part.name + ".weight"] = target;
    target.first_row += part.rows;
  }
}

Tensor NormedLinear::operator()(const Pass& pass, const Tensor& x,
                                std::string_view activation) const {
  const bool has_bias =
      std::ranges::any_of(products_, [](const Product& one) { return bool(one.bias); });
  c10::SmallVector<Tensor, 3> data;
  c10::SmallVector<int64_t, 3> types;
  c10::SmallVector<Tensor, 3> biases;
  c10::SmallVector<Tensor, 3> scales;
  for (const Product& product : products_) {
    data.push_back(pass[product.weight]);
    types.push_back(product.type);
    if (product.scale) scales.push_back(pass[product.scale]);
    if (has_bias) {
      biases.push_back(product.bias ? pass[product.bias].to(pass.dtype)
                                    : x.new_zeros_symint({data.back().sym_size(0)}));
    }
  }
  const bool is_fused = !activation.empty() && !lora_.is_used(pass);
  Tensor y = gguf_normed_linear(x, pass[norm_.weight], norm_.epsilon, data, types, biases, is_fused,
                                is_fused ? activation : "silu", scales);
  if (is_fused) return y;
  y = lora_.add(pass, y, x, norm_, /*gated=*/activation == "silu");
  if (activation.empty() || activation == "silu") return y;
  return apply_gate(y.slice(1, 0, {}, 2), y.slice(1, 1, {}, 2), activation);
}

}  // namespace opkiln::runtime
