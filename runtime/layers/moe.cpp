#include "runtime/layers/moe.h"

#include <opkiln/elementwise.h>
#include <opkiln/gguf.h>
#include <opkiln/moe.h>

#include <algorithm>
#include <cmath>

namespace opkiln::runtime {
namespace {

using at::Tensor;

constexpr int64_t kF32 = 0;  // ggml's id

Product load_router(Loader& loader, const llm::Config& config, int layer) {
  const std::string stored = stored_name(layer, "ffn_gate_inp");
  const StoredTensor& matrix =
      loader.settings.use(stored + ".weight", {config.experts, config.width});
  Product router(loader.packed(weight_name(layer, "router.weight"), {matrix}), matrix.type);
  if (loader.settings.has_tensor(stored + ".bias")) {
    router.bias =
        loader.floats(weight_name(layer, "router.bias"), stored + ".bias", {config.experts});
  }
  return router;
}

// They stay as the file has them, so that on the CPU they are a view of it.
Product load_experts(Loader& loader, int layer, std::string_view part, const Shape& shape) {
  Settings& settings = loader.settings;
  const std::string stored = stored_name(layer, join("ffn_", part, "_exps"));
  const std::string name = weight_name(layer, join("experts.", part));
  const StoredTensor& matrices = settings.use(stored + ".weight", shape);
  Product product(loader.packed(name + ".weight", {matrices}), matrices.type);
  if (settings.has_tensor(stored + ".bias")) {
    product.bias =
        loader.bias(name + ".bias", {settings.use(stored + ".bias", {shape[0], shape[1]})});
  }
  if (settings.has_tensor(stored + ".scale")) {
    settings.use(stored + ".scale", {shape[0]});
    product.scale = loader.computed(name + ".scale", [=](const gguf::File& file) {
      return file.dense(stored + ".scale").unsqueeze(1).repeat({1, shape[1]});
    });
  }
  settings.ignore_tensors(stored + ".input_scale");
  return product;
}

}  // namespace

Moe::Moe(Loader& loader, const llm::Config& config, int layer, RmsNorm norm, MoeOptions options)
    : norm_(norm),
      activation_(options.activation),
      top_k_(config.experts_per_token),
      router_(load_router(loader, config, layer)) {
  const auto add = [&](const char* part, int64_t rows, int64_t columns) {
    experts_.push_back(load_experts(loader, layer, part, {config.experts, rows, columns}));
  };
  if (loader.settings.has_tensor(stored_name(layer, "ffn_gate_up_exps.weight"))) {
    add("gate_up", 2 * config.expert_hidden, config.width);
  } else {
    add("gate", config.expert_hidden, config.width);
    add("up", config.expert_hidden, config.width);
  }
  add("down", config.width, config.expert_hidden);
  if (options.has_router_norm) {
    const std::string stored = stored_name(layer, "ffn_gate_inp.scale");
    loader.settings.use(stored, {config.width});
    const auto make = [stored, root = std::sqrt(config.width)](const gguf::File& file) {
      return file.dense(stored).div(root);
    };
    router_norm_ = {loader.computed(weight_name(layer, "router_norm"), make), norm.epsilon};
  }
  if (!options.has_shared_expert) return;

  const int64_t hidden = loader.settings.count("expert_shared_feed_forward_length", config.hidden);
  shared_.emplace(loader, layer, norm, config.width, hidden, MlpOptions{.is_shared_expert = true});
  const std::string gate = stored_name(layer, "ffn_gate_inp_shexp.weight");
  const bool is_matrix = loader.settings.tensor(gate).shape.size() == 2;  // Converters differ.
  shared_gate_ = loader.floats(weight_name(layer, "shared_gate"), gate,
                               is_matrix ? Shape{1, config.width} : Shape{config.width});
}

Tensor Moe::operator()(const Pass& pass, const Tensor& input, Tensor residual) const {
  const Tensor x = norm_(pass, input);
  // A rounded logit would change the choice.
  const Tensor wide =
      router_norm_.weight ? router_norm_(pass, input.to(at::kFloat)) : x.to(at::kFloat);
  const auto [weights, ids] =
      moe_route(gguf_linear(wide, pass[router_.weight], router_.type,
                            if_defined(router_.bias ? pass[router_.bias] : Tensor())),
                top_k_);
  if (shared_) {
    const Tensor gate = sigmoid_forward(gguf_linear(wide, pass[shared_gate_].view({1, -1}), kF32));
    residual = (*shared_)(pass, input, {}).mul(gate).add(residual).to(pass.dtype);
  }

  const bool has_bias = std::ranges::any_of(experts_, [](auto& one) { return bool(one.bias); });
  const bool has_scale = std::ranges::any_of(experts_, [](auto& one) { return bool(one.scale); });
  std::vector<Tensor> data;
  std::vector<int64_t> types;
  std::vector<Tensor> biases;
  std::vector<Tensor> scales;
  for (const Product& product : experts_) {
    const auto add = [&](std::vector<Tensor>& list, const Tensor& all) {
      const bool is_merged = experts_.size() == 2 && &product == &experts_[0];
      for (const Tensor& part : is_merged ? all.chunk(2, 1) : std::vector{all})
        list.push_back(part);
    };
    const c10::SymIntArrayRef rows = pass[product.weight].sym_sizes().slice(0, 2);
    add(data, pass[product.weight]);
    types.resize(data.size(), product.type);
    if (has_bias)
      add(biases, product.bias ? pass[product.bias].to(pass.dtype) : x.new_zeros_symint(rows));
    if (has_scale) add(scales, product.scale ? pass[product.scale] : wide.new_ones_symint(rows));
  }
  return gguf_experts(x, ids, weights, data, types, biases, activation_, scales,
                      if_defined(residual));
}

}  // namespace opkiln::runtime
