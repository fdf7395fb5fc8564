#include "runtime/layers/mlp.h"

#include <opkiln/elementwise.h>

namespace opkiln::runtime {
namespace {

Matrix load_matrix(Loader& loader, int layer, std::string_view name, bool is_shared_expert,
                   int64_t rows, int64_t columns) {
  return {loader, stored_name(layer, join(name, is_shared_expert ? "_shexp" : "")), rows, columns};
}

NormedLinear load_gate_and_up(Loader& loader, int layer, RmsNorm norm, int64_t width,
                              int64_t hidden, bool is_shared_expert, bool& is_fused) {
  std::array both{load_matrix(loader, layer, "ffn_gate", is_shared_expert, hidden, width),
                  load_matrix(loader, layer, "ffn_up", is_shared_expert, hidden, width)};
  share_scales(both);
  const auto& [gate, up] = both;
  is_fused = gate.joins(up) && !gate.bias;
  std::vector<Product> products;
  if (is_fused) {
    products = {{loader, weight_name(layer, "gate.both"), {gate, up}, Rows::kInterleaved}};
  } else {
    products = {{loader, weight_name(layer, "gate.gate"), {gate}},
                {loader, weight_name(layer, "gate.up"), {up}}};
  }
  return {norm, products, {loader, {gate, up}, is_fused ? Rows::kInterleaved : Rows::kStacked}};
}

}  // namespace

Mlp::Mlp(Loader& loader, int layer, RmsNorm norm, int64_t width, int64_t hidden,
         bool is_shared_expert)
    : gate_and_up_(
          load_gate_and_up(loader, layer, norm, width, hidden, is_shared_expert, is_fused_)),
      down_(loader, weight_name(layer, "down"),
            load_matrix(loader, layer, "ffn_down", is_shared_expert, width, hidden)) {}

at::Tensor Mlp::operator()(const Pass& pass, const at::Tensor& input,
                           const at::Tensor& residual) const {
  at::Tensor x = gate_and_up_(pass, input, /*gated=*/is_fused_);
  if (!is_fused_) {
    const std::vector<at::Tensor> halves = x.chunk(2, 1);
    x = silu_mul(halves[0], halves[1]);
  }
  return down_(pass, x, residual);
}

}  // namespace opkiln::runtime
