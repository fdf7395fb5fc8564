// The updates of one site become one pair of factors: their A's stacked, and their B's as the
// blocks of a matrix that is otherwise zero. So Q, K and V take one launch, and gate and up
// another.

#include "runtime/adapter/adapter.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <atomic>
#include <filesystem>

#include "runtime/engine/device.h"
#include "runtime/gguf/mapping.h"
#include "runtime/layers/expert_lora.h"

namespace opkiln {
namespace runtime {
namespace {

using at::Tensor;

enum class RowOrder : uint8_t { kOfGguf, kOfTransformers };

LoraUpdates read_gguf_adapter(const gguf::File& file, const llm::Config& config) {
  using Kind = gguf::Value::Kind;
  const gguf::Header& header = file.header();
  const auto expect = [&](const char* key, std::string_view wanted) {
    const auto value = header.find(key, Kind::kString);
    if (const std::string_view found = value ? value->text() : ""; found != wanted) {
      throw gguf::Error(join(file.path(), " is no LoRA adapter for this model: its ", key, " is ",
                             in_quotes(found), ", not ", in_quotes(wanted)));
    }
  };
  expect("general.type", "adapter");
  expect("adapter.type", "lora");
  expect("general.architecture", config.architecture);
  if (constexpr const char* kKey = "adapter.alora.invocation_tokens"; header.find(kKey))
    throw gguf::Error(join(file.path(), " has ", kKey, ", which opkiln does not run"));
  const auto stated = header.find("adapter.lora.alpha", Kind::kFloat);
  const double alpha = stated ? stated->number() : 0;

  LoraUpdates updates;
  for (const gguf::TensorInfo* tensor : file.tensors()) {
    const bool is_a = tensor->name.ends_with(".lora_a");
    if (!is_a && !tensor->name.ends_with(".lora_b")) {
      throw gguf::Error(
          join(file.path(), " has a tensor that is no LoRA factor: ", in_quotes(tensor->name)));
    }
    const std::string name(tensor->name.substr(0, tensor->name.rfind('.')));
    LoraUpdate& update = updates[name];
    update.label = name;
    (is_a ? update.a : update.b) = file.dense(tensor->name);
    if (is_a && alpha != 0 && update.a.dim() > 1) update.scale = alpha / double(update.a.size(-2));
  }
  return updates;
}

// Of a factor, or of those of all the target's experts.
Shape shape_for(const LoraTarget& target, int64_t rows, int64_t columns) {
  return target.experts > 0 ? Shape{target.experts, rows, columns} : Shape{rows, columns};
}

const LoraTarget& target_of(const Network& network, const std::string& name,
                            const LoraUpdate& update, const std::string& source) {
  const auto refuse = [&](const auto&... parts) {
    throw gguf::Error(join(source, ": ", in_quotes(update.label), parts...));
  };
  const auto found = network.lora_targets.find(name);
  if (found == network.lora_targets.end()) refuse(" is for no linear layer of this model");
  const LoraTarget& target = found->second;
  const auto& [label, a, b, scale] = update;
  if (!a.defined() || !b.defined()) refuse(" has only one of its two factors");
  const int64_t rank = a.dim() > 1 ? a.size(-2) : 0;
  if (a.sizes().vec() != shape_for(target, rank, target.columns) ||
      b.sizes().vec() != shape_for(target, target.rows, rank)) {
    refuse(" has the factors ", b.sizes(), " and ", a.sizes(), ", but the model's layer is ",
           at::IntArrayRef(shape_for(target, target.rows, target.columns)));
  }
  return target;
}

// Along the first dimension, from transformers' order to the file's.
Tensor reordered(const Tensor& factor, const HeadOrder& order) {
  const Tensor heads =
      factor.slice(0, order.first).unflatten(0, {-1, order.outer, order.inner, order.size});
  return at::cat({factor.slice(0, 0, order.first), heads.transpose(1, 2).flatten(0, 3)});
}

// With the scale in B. `weight_of` gives one of the network's.
LoraFactors in_files_order(const LoraUpdate& update, const LoraTarget& target, RowOrder order,
                           const std::function<Tensor(Weight)>& weight_of) {
  const Tensor b = update.b.to(at::kFloat).mul(update.scale);
  if (order == RowOrder::kOfGguf || update.a.numel() == 0) return {update.a, b};
  if (target.pefts_scale)
    return {update.a, b.mul(weight_of(target.pefts_scale).to(b).unsqueeze(2))};
  if (target.experts > 0) return {update.a, b};
  return {reordered(update.a.t(), target.column_order).t(), reordered(b, target.row_order)};
}

LoraUpdates read_peft_folder(const std::string& path, const llm::Config& model) {
  const Mapping config(path + "/adapter_config.json");
  return read_peft(config.bytes(), read_safetensors(path + "/adapter_model.safetensors"), model,
                   path);
}

LoraFactors zero_factors(const LoraTarget& target, int64_t rank, const llm::Model& model) {
  const at::TensorOptions like =
      at::dtype(target.is_float32 ? at::kFloat : model.dtype()).device(model.device());
  // lora_add reads B a rank at a time.
  if (target.experts == 0)
    return {at::zeros({rank, target.columns}, like), at::zeros({rank, target.site_rows}, like).t()};
  const int64_t padded = (rank + kExpertRankStep - 1) / kExpertRankStep * kExpertRankStep;
  return {at::zeros(shape_for(target, padded, target.columns), like),
          at::zeros(shape_for(target, target.site_rows, padded), like)};
}

llm::Adapter assemble(const llm::Model& model, const LoraUpdates& updates, RowOrder order,
                      const std::string& source) {
  if (updates.empty()) throw gguf::Error(source + " has no LoRA factors");
  const std::shared_ptr<const Network>& network = model.parts().network;
  const at::NoGradGuard no_grad;
  std::map<int, int64_t> ranks;
  for (const auto& [name, update] : updates) {
    const int site = target_of(*network, name, update, source).site;
    ranks[site] += update.a.size(-2);
  }

  std::vector<LoraFactors> sites;
  for (const auto& [name, target] : network->lora_targets) {
    if (target.site >= std::ssize(sites)) sites.resize(target.site + 1);
    if (!sites[target.site].a.defined())
      sites[target.site] = zero_factors(target, ranks[target.site], model);
  }
  const auto weight_of = [&](Weight weight) { return model.parts().weights[weight.index]; };
  for (const auto& [name, update] : updates) {
    const LoraTarget& target = network->lora_targets.at(name);
    const int64_t rank = update.a.size(-2);
    const int64_t first = ranks[target.site] -= rank;
    auto [a, b] = in_files_order(update, target, order, weight_of);
    if (rank > 0) b = reordered(b, target.loaded_order);
    sites[target.site].a.narrow(-2, first, rank).copy_(a);
    sites[target.site]
        .b
        .slice(-2, target.first_row, target.first_row + target.rows * target.row_step,
               target.row_step)
        .narrow(-1, first, rank)
        .copy_(b);
  }
  // An engine may use it on another stream.
  if (!model.device().is_cpu()) current_stream(model.device()).synchronize();

  static std::atomic<uint64_t> count;
  return llm::Adapter(std::make_shared<llm::Adapter::Parts>(
      llm::Adapter::Parts{++count, network, std::move(sites)}));
}

}  // namespace

std::map<std::string, Tensor> gguf_factors(const Network& network, const gguf::File& file,
                                           const std::string& folder) {
  std::map<std::string, Tensor> tensors;
  const auto append = [&](const std::string& name, const Tensor& a, const Tensor& b) {
    Tensor& all_a = tensors[name + ".lora_a"];
    Tensor& all_b = tensors[name + ".lora_b"];
    all_a = all_a.defined() ? at::cat({all_a, a.to(at::kFloat)}, -2) : a.to(at::kFloat);
    all_b = all_b.defined() ? at::cat({all_b, b}, -1) : b;
  };
  const auto weight_of = [&](Weight weight) {
    return network.recipes[weight.index].make(file, at::dtype(at::kFloat));
  };
  for (const auto& entry : read_peft_folder(folder, network.config)) {
    const std::string& name = entry.first;
    const LoraUpdate& update = entry.second;
    const LoraTarget& target = target_of(network, name, update, folder);
    if (name == "per_layer_model_proj.weight") {
      throw gguf::Error(join(folder, ": llama.cpp would silently leave out ",
                             in_quotes(update.label), "; tune with that layer in exclude_modules"));
    }
    const auto [a, own] = in_files_order(update, target, RowOrder::kOfTransformers, weight_of);
    if (target.experts > 0) {  // The file may have gate and up apart.
      for (const auto& [other, part] : network.lora_targets) {
        if (part.site == target.site && file.contains(other))
          append(other, a, own.narrow(1, part.first_row, part.rows));
      }
      continue;
    }
    // Where the file has merged the matrix with others, their updates become one of a higher rank.
    const auto whole = std::ranges::find_if(network.lora_targets, [&](const auto& other) {
      const int64_t first = target.first_row - other.second.first_row;
      if (file.contains(name)) return other.first == name;
      return file.contains(other.first) && other.second.site == target.site && first >= 0 &&
             first + target.rows <= other.second.rows;
    });
    if (whole == network.lora_targets.end()) {
      throw gguf::Error(join(folder, ": llama.cpp cannot apply ", in_quotes(update.label),
                             ", since ", file.path(), " has no tensor ", in_quotes(name)));
    }
    const Tensor b = at::zeros({whole->second.rows, a.size(0)}, at::kFloat);
    b.narrow(0, target.first_row - whole->second.first_row, target.rows).copy_(own);
    append(whole->first, a, b);
  }
  if (tensors.empty()) throw gguf::Error(folder + " has no LoRA factors");
  return tensors;
}

}  // namespace runtime

llm::Adapter llm::Adapter::load(const Model& model, const std::string& path) {
  using runtime::RowOrder;
  if (!std::filesystem::is_directory(path)) {
    return assemble(model, runtime::read_gguf_adapter(gguf::File(path), model.config()),
                    RowOrder::kOfGguf, path);
  }
  return assemble(model, runtime::read_peft_folder(path, model.config()), RowOrder::kOfTransformers,
                  path);
}

llm::Adapter llm::Adapter::from_peft(const Model& model, std::string_view config,
                                     const std::map<std::string, at::Tensor>& tensors) {
  const std::string source = "the adapter";
  return assemble(model, runtime::read_peft(config, tensors, model.config(), source),
                  runtime::RowOrder::kOfTransformers, source);
}

}  // namespace opkiln
