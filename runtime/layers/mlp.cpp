#include "runtime/layers/mlp.h"

namespace opkiln::runtime {
namespace {

Matrix load_matrix(Loader& loader, int layer, std::string_view name, const MlpOptions& options,
                   int64_t rows, int64_t columns) {
  return {loader, stored_name(layer, join(name, options.is_shared_expert ? "_shexp" : "")), rows,
          columns};
}

NormedLinear load_gate_and_up(Loader& loader, int layer, RmsNorm norm, int64_t width,
                              int64_t hidden, const MlpOptions& options, bool& is_fused) {
  std::vector<Matrix> both;
  if (!options.has_merged_gate)
    both.push_back(load_matrix(loader, layer, "ffn_gate", options, hidden, width));
  both.push_back(load_matrix(loader, layer, "ffn_up", options, hidden * (1 + both.empty()), width));
  share_scales(both);
  is_fused = both.front().joins(both.back()) && !both.front().bias;
  const Rows order = is_fused ? Rows::kInterleaved : Rows::kStacked;
  std::vector<Product> products;
  if (is_fused || options.has_merged_gate) {
    products = {{loader, weight_name(layer, "gate.both"), both, order}};
  } else {
    products = {{loader, weight_name(layer, "gate.gate"), {both[0]}},
                {loader, weight_name(layer, "gate.up"), {both[1]}}};
  }
  return {norm, products, {loader, both, order}};
}

}  // namespace

Mlp::Mlp(Loader& loader, int layer, RmsNorm norm, int64_t width, int64_t hidden,
         const MlpOptions& options)
    : activation_(options.activation),
      gate_and_up_(load_gate_and_up(loader, layer, norm, width, hidden, options, is_fused_)),
      down_(loader, weight_name(layer, "down"),
            load_matrix(loader, layer, "ffn_down", options, width, hidden)) {
  if (options.post_norm != nullptr)
    post_norm_ = load_norm(loader, layer, options.post_norm, width, norm.epsilon);
}

std::vector<Product> Mlp::bare_products(const Pass& pass) const {
  const std::vector<Product> both{gate_and_up_.products()[0], down_.product()};
  const bool is_bare = is_fused_ && !post_norm_.weight && !both[0].scale && !both[1].scale &&
                       !both[1].bias && !gate_and_up_.lora().is_used(pass) &&
                       !down_.lora().is_used(pass);
  return is_bare ? both : std::vector<Product>();
}

at::Tensor Mlp::operator()(const Pass& pass, const at::Tensor& input,
                           const at::Tensor& residual) const {
  at::Tensor x = gate_and_up_(pass, input, is_fused_ ? activation_ : "");
  if (!is_fused_) {
    const std::vector<at::Tensor> halves = x.chunk(2, 1);
    x = apply_gate(halves[0], halves[1], activation_);
  }
  return down_(pass, x, post_norm_, residual);
}

}  // namespace opkiln::runtime
