#include "runtime/layers/delta_net.h"

#include <opkiln/linear_attention.h>

namespace opkiln::runtime {
namespace {

using at::Tensor;

NormedLinear load_input(Loader& loader, const llm::Config& config, const DeltaNetShape& shape,
                        int layer) {
  const RmsNorm norm = load_norm(loader, layer, "attn_norm", config.width, config.epsilon);
  const auto part = [&](const char* name, int64_t rows, HeadOrder order) {
    return MatrixPart{stored_name(layer, name), rows, order};
  };
  const HeadOrder of_values = shape.order_of_values(0, shape.value_dim);
  const HeadOrder of_gates = shape.order_of_values(0, 1);
  const std::vector<MatrixPart> parts{
      part("attn_qkv", shape.channels(), shape.order_of_values(2 * shape.keys(), shape.value_dim)),
      part("attn_gate", shape.values(), of_values), part("ssm_beta", shape.value_heads, of_gates),
      part("ssm_alpha", shape.value_heads, of_gates)};
  std::vector<Matrix> matrices = load_parts(loader, stored_name(layer, "attn_qkv_gate"),
                                            std::span(parts).first(2), config.width);
  for (Matrix& matrix : load_parts(loader, stored_name(layer, "ssm_beta_alpha"),
                                   std::span(parts).last(2), config.width))
    matrices.push_back(std::move(matrix));
  return {loader, norm, weight_name(layer, "input"), std::move(matrices), parts};
}

}  // namespace

DeltaNetShape::DeltaNetShape(Settings& settings)
    : conv_width(settings.count("ssm.conv_kernel")),
      key_heads(settings.count("ssm.group_count")),
      key_dim(settings.count("ssm.state_size")),
      value_heads(settings.count("ssm.time_step_rank")),
      value_dim(settings.count("ssm.inner_size") / value_heads) {
  if (conv_width < 2 || conv_width > 4)
    settings.refuse(" has a convolution of width ", conv_width, "; opkiln runs 2 to 4");
  for (const int64_t dim : {key_dim, value_dim}) {
    if (dim == 0 || dim % 8 != 0 || dim > 256)
      settings.refuse(" has recurrent heads of size ", dim,
                      "; opkiln runs multiples of 8 up to 256");
  }
  if (value_heads % key_heads != 0)
    settings.refuse(" has ", value_heads, " value heads on ", key_heads, " key heads");
}

DeltaNet::DeltaNet(Loader& loader, const llm::Config& config, int layer)
    : shape_(loader.settings),
      input_(load_input(loader, config, shape_, layer)),
      output_(loader, weight_name(layer, "output"),
              {loader, stored_name(layer, "ssm_out"), config.width, shape_.values()}),
      conv_state_(loader.state({shape_.conv_width - 1, shape_.channels()})),
      state_(loader.state({shape_.value_heads, shape_.value_dim, shape_.key_dim})) {
  loader.lora_targets.at(stored_name(layer, "ssm_out.weight")).column_order =
      shape_.order_of_values(0, shape_.value_dim);
  const auto floats = [&](const char* name, const char* stored, at::IntArrayRef shape) {
    return loader.floats(weight_name(layer, name), stored_name(layer, stored), shape);
  };
  conv_ = floats("conv", "ssm_conv1d.weight", {shape_.channels(), shape_.conv_width});
  a_ = floats("a", "ssm_a", {shape_.value_heads});
  dt_bias_ = floats("dt_bias", "ssm_dt.bias", {shape_.value_heads});
  norm_ = {floats("ssm_norm", "ssm_norm.weight", {shape_.value_dim}), config.epsilon};
}

Tensor DeltaNet::operator()(const Pass& pass, const Tensor& stream) const {
  const Tensor all = pass.batch.by_sequence(input_(pass, stream));
  const std::vector<Tensor> parts = all.split_with_sizes(
      {shape_.channels(), shape_.values(), shape_.value_heads, shape_.value_heads}, -1);
  const StateSlots slots = pass.batch.slots_of_states();

  const std::vector<Tensor> qkv =
      causal_conv1d(pass[conv_state_], parts[0], pass[conv_], slots)
          .split_with_sizes({shape_.keys(), shape_.keys(), shape_.values()}, -1);
  const auto heads = [](const Tensor& x, int64_t count, int64_t dim) {
    return x.unflatten(-1, {count, dim});
  };
  const Tensor x = gated_delta_rule(pass[state_], heads(qkv[0], shape_.key_heads, shape_.key_dim),
                                    heads(qkv[1], shape_.key_heads, shape_.key_dim),
                                    heads(qkv[2], shape_.value_heads, shape_.value_dim), parts[3],
                                    parts[2], slots,
                                    {.tiled = true,
                                     .l2_norm = true,
                                     .a = pass[a_],
                                     .dt_bias = pass[dt_bias_],
                                     .z = heads(parts[1], shape_.value_heads, shape_.value_dim),
                                     .norm_weight = pass[norm_.weight],
                                     .epsilon = norm_.epsilon});
  return output_(pass, x.view_symint({stream.sym_size(0), shape_.values()}), stream);
}

}  // namespace opkiln::runtime
