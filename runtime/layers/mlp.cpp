#include "runtime/layers/mlp.h"

#include <opkiln/elementwise.h>

namespace opkiln::runtime {
namespace {

NormedLinear load_gate_and_up(Loader& loader, const llm::Config& config, int layer,
                              const std::string& norm_name, bool& is_fused) {
  const RmsNorm norm = load_norm(loader, layer, norm_name, config.width, config.epsilon);
  std::array both{Matrix(loader, stored_name(layer, "ffn_gate"), config.hidden, config.width),
                  Matrix(loader, stored_name(layer, "ffn_up"), config.hidden, config.width)};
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

Mlp::Mlp(Loader& loader, const llm::Config& config, int layer, const std::string& norm_name)
    : gate_and_up_(load_gate_and_up(loader, config, layer, norm_name, is_fused_)),
      down_(loader, weight_name(layer, "down"),
            {loader, stored_name(layer, "ffn_down"), config.width, config.hidden}) {}

at::Tensor Mlp::operator()(const Pass& pass, const at::Tensor& stream) const {
  at::Tensor x = gate_and_up_(pass, stream, /*gated=*/is_fused_);
  if (!is_fused_) {
    const std::vector<at::Tensor> halves = x.chunk(2, 1);
    x = silu_mul(halves[0], halves[1]);
  }
  return down_(pass, x, stream);
}

}  // namespace opkiln::runtime
