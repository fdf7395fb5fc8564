#include "runtime/layers/moe.h"

#include <ATen/ops/cat.h>
#include <opkiln/elementwise.h>
#include <opkiln/gguf.h>
#include <opkiln/moe.h>
#include <opkiln/norm.h>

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
Product load_part(Loader& loader, int layer, std::string_view part, const Shape& shape) {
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

std::vector<Product> load_experts(Loader& loader, const llm::Config& config, int layer) {
  std::vector<Product> products;
  const auto add = [&](const char* part, int64_t rows, int64_t columns) {
    products.push_back(load_part(loader, layer, part, {config.experts, rows, columns}));
  };
  if (loader.settings.has_tensor(stored_name(layer, "ffn_gate_up_exps.weight"))) {
    add("gate_up", 2 * config.expert_hidden, config.width);
  } else {
    add("gate", config.expert_hidden, config.width);
    add("up", config.expert_hidden, config.width);
  }
  add("down", config.width, config.expert_hidden);
  return products;
}

std::optional<Tensor> if_given(const Pass& pass, Weight weight) {
  return weight ? std::optional(pass[weight]) : std::nullopt;
}

}  // namespace

Moe::Moe(Loader& loader, const llm::Config& config, int layer, RmsNorm norm, ExpertOptions options)
    : norm_(norm),
      activation_(options.activation),
      top_k_(config.experts_per_token),
      router_(load_router(loader, config, layer)),
      experts_(load_experts(loader, config, layer)),
      router_lora_(loader, stored_name(layer, "ffn_gate_inp.weight"), config.experts, config.width),
      gate_and_up_lora_(
          loader, stored_name(layer, "ffn_gate_up_exps.weight"),
          {config.experts, 2 * config.expert_hidden, config.width},
          {stored_name(layer, "ffn_gate_exps.weight"), stored_name(layer, "ffn_up_exps.weight")}),
      down_lora_(loader, stored_name(layer, "ffn_down_exps.weight"),
                 {config.experts, config.width, config.expert_hidden}, {},
                 options.has_router_scale ? experts_.back().scale : Weight()) {
  if (options.has_router_norm) {
    const std::string stored = stored_name(layer, "ffn_gate_inp.scale");
    loader.settings.use(stored, {config.width});
    const auto make = [stored, root = std::sqrt(config.width)](const gguf::File& file) {
      return file.dense(stored).div(root);
    };
    router_norm_ = loader.computed(weight_name(layer, "router_norm"), make);
  }
  if (!options.has_shared_expert) return;

  const int64_t hidden = loader.settings.count("expert_shared_feed_forward_length", config.hidden);
  Mlp mlp(loader, layer, norm, config.width, hidden, MlpOptions{.is_shared_expert = true});
  const std::string gate = stored_name(layer, "ffn_gate_inp_shexp.weight");
  const bool is_matrix = loader.settings.tensor(gate).shape.size() == 2;  // Converters differ.
  shared_ = {std::move(mlp),
             loader.floats(weight_name(layer, "shared_gate"), gate,
                           is_matrix ? Shape{1, config.width} : Shape{config.width}),
             LoraSite(loader, gate, 1, config.width)};
}

Tensor Moe::add_shared(const Pass& pass, const Tensor& input, const Tensor& residual) const {
  if (!shared_) return residual;
  const Tensor x = rms_norm(input.to(at::kFloat), pass[norm_.weight].to(at::kFloat), norm_.epsilon);
  const Tensor gate =
      shared_->gate_lora.add(pass, gguf_linear(x, pass[shared_->gate].view({1, -1}), kF32), x);
  return shared_->mlp(pass, input, {}).mul(sigmoid_forward(gate)).add(residual).to(pass.dtype);
}

Tensor Moe::in_steps(const Pass& pass, const Tensor& input, const Tensor& residual) const {
  const Tensor read =
      rms_norm(input.to(at::kFloat),
               pass[router_norm_ ? router_norm_ : norm_.weight].to(at::kFloat), norm_.epsilon);
  const Tensor logits =
      gguf_linear(read, pass[router_.weight], router_.type, if_given(pass, router_.bias));
  const auto routing = moe_route(router_lora_.add(pass, logits, read), top_k_);
  const Tensor& ids = std::get<1>(routing);
  const auto multiply = [&](const Product& product, const Tensor& x) {
    return gguf_expert_linear(
        x, pass[product.weight], product.type, ids,
        if_defined(product.bias ? pass[product.bias].to(pass.dtype) : Tensor()),
        if_given(pass, product.scale));
  };
  const Tensor x = norm_(pass, input);
  Tensor both = multiply(experts_[0], x);
  if (experts_.size() == 3) both = at::cat({both, multiply(experts_[1], x)}, 2);
  const std::vector<Tensor> halves = gate_and_up_lora_.add(pass, both, x, ids).chunk(2, 2);
  const Tensor hidden = apply_gate(halves[0], halves[1], activation_);
  const Tensor results = down_lora_.add(pass, multiply(experts_.back(), hidden), hidden, ids);
  const Tensor sum = results.mul(std::get<0>(routing).unsqueeze(2)).sum(1);
  return (residual.defined() ? sum.add(residual) : sum).to(pass.dtype);
}

Tensor Moe::operator()(const Pass& pass, const Tensor& input, Tensor residual) const {
  if (router_lora_.is_used(pass) || gate_and_up_lora_.is_used(pass) || down_lora_.is_used(pass))
    return in_steps(pass, input, add_shared(pass, input, residual));
  MoeOptions options{.activation = activation_,
                     .router_bias = if_given(pass, router_.bias),
                     .router_norm_weight = if_given(pass, router_norm_)};
  std::vector<Tensor> shared_data;
  std::vector<int64_t> shared_types;
  if (shared_ && !shared_->gate_lora.is_used(pass)) {
    for (const Product& product : shared_->mlp.bare_products(pass)) {
      shared_data.push_back(pass[product.weight]);
      shared_types.push_back(product.type);
    }
    if (!shared_data.empty()) options.shared_gate = pass[shared_->gate].view({-1});
  }
  if (shared_data.empty()) residual = add_shared(pass, input, residual);
  options.shared_data = shared_data;
  options.shared_types = shared_types;

  const bool has_bias = std::ranges::any_of(experts_, [](auto& one) { return bool(one.bias); });
  const bool has_scale =
      std::any_of(experts_.begin(), experts_.end() - 1, [](auto& one) { return bool(one.scale); });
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
      add(biases, product.bias ? pass[product.bias].to(pass.dtype) : input.new_zeros_symint(rows));
    if (has_scale || product.scale)
      add(scales,
          product.scale ? pass[product.scale] : input.new_ones_symint(rows, at::dtype(at::kFloat)));
  }
  options.biases = biases;
  options.scales = scales;
  options.residual = if_defined(residual);
  return gguf_moe(input, pass[norm_.weight], norm_.epsilon, pass[router_.weight], router_.type,
                  top_k_, data, types, options);
}

}  // namespace opkiln::runtime
