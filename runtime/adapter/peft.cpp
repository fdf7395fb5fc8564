// PEFT's form of an adapter: adapter_config.json, and tensors in a safetensors file.

#include <cmath>
#include <cstring>
#include <regex>

#include "runtime/adapter/adapter.h"
#include "runtime/adapter/json.h"
#include "runtime/gguf/mapping.h"

namespace opkiln::runtime {
namespace {

void check_options(const Json& config, const std::string& source) {
  const auto refuse = [&](const auto&... parts) {
    throw gguf::Error(join(source, parts..., ", which opkiln does not run"));
  };
  if (const std::string& type = config["peft_type"].text; type != "LORA")
    refuse(" has the peft_type ", in_quotes(type));
  // The other ways to start, such as PiSSA, change the base weights.
  if (const std::string& start = config["init_lora_weights"].text;
      !start.empty() && start != "gaussian" && start != "eva" && start != "orthogonal")
    refuse(" has init_lora_weights ", in_quotes(start));
  if (config["lora_alpha"].kind != Json::Kind::kNumber)
    throw gguf::Error(source + " has no number for lora_alpha");

  // These are honoured, or show in the tensors, or have no effect on a result.
  static const std::set<std::string_view> known{
      "alpha_pattern",   "auto_mapping",        "ensure_weight_tying", "eva_config",
      "exclude_modules", "fan_in_fan_out",      "inference_mode",      "init_lora_weights",
      "layers_pattern",  "layers_to_transform", "modules_to_save",     "rank_pattern",
      "runtime_config",  "target_modules",      "target_parameters",   "use_rslora"};
  for (const Json& option : config.items) {
    const bool is_on =
        option.kind == Json::Kind::kBool ? option.number != 0 : !option.items.empty();
    if (is_on && !known.contains(option.key)) refuse(" has the option ", option.key);
  }
}

double alpha_of(const Json& config, const std::string& module, const std::string& source) {
  for (const Json& pattern : config["alpha_pattern"].items) {
    try {
      if (std::regex_match(module, std::regex("(.*\\.)?(" + pattern.key + ")")))
        return pattern.number;
    } catch (const std::regex_error&) {
      throw gguf::Error(join(source, " has ", in_quotes(pattern.key),
                             " in alpha_pattern, which is no ECMAScript regular expression"));
    }
  }
  return config["lora_alpha"].number;
}

// The GGUF name of a module's weight, or nothing.
std::string gguf_name_of(std::string_view module) {
  static const std::map<std::string_view, const char*> names{
      {"self_attn.q_proj", "attn_q"},
      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},
      {"self_attn.o_proj", "attn_output"},
      {"self_attn.qkv_proj", "attn_qkv"},
      {"mlp.gate_up_proj", "ffn_up"},
      {"per_layer_input_gate", "inp_gate"},
      {"per_layer_projection", "proj"},
      {"mlp.gate_proj", "ffn_gate"},
      {"mlp.up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"},
      {"linear_attn.in_proj_qkv", "attn_qkv"},
      {"linear_attn.in_proj_z", "attn_gate"},
      {"linear_attn.in_proj_b", "ssm_beta"},
      {"linear_attn.in_proj_a", "ssm_alpha"},
      {"linear_attn.out_proj", "ssm_out"},
      {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
      {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
      {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
      {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
      {"mlp.gate", "ffn_gate_inp"},
      {"mlp.router", "ffn_gate_inp"},
      {"router.proj", "ffn_gate_inp"},
      {"mlp.experts.gate_up_proj", "ffn_gate_up_exps"},
      {"mlp.experts.down_proj", "ffn_down_exps"},
      {"experts.gate_up_proj", "ffn_gate_up_exps"},
      {"experts.down_proj", "ffn_down_exps"}};
  if (module == "lm_head") return "output.weight";
  for (const std::string_view wrapper : {"model.", "language_model.", "model."}) {
    if (module.starts_with(wrapper)) module.remove_prefix(wrapper.size());
  }
  if (module == "per_layer_model_projection") return "per_layer_model_proj.weight";
  if (!module.starts_with("layers.")) return "";
  module.remove_prefix(std::strlen("layers."));
  const size_t dot = module.find('.');
  const auto found = names.find(module.substr(dot + 1));
  return found == names.end() ? ""
                              : join("blk.", module.substr(0, dot), '.', found->second, ".weight");
}

bool is_of_experts(const std::string& module) {
  return module.ends_with(".experts") || module.ends_with(".experts.base_layer");
}

// PEFT wraps the experts once for each parameter, and its keys do not say for which. A has the
// ranks of each expert in turn, and B the experts of each rank.
void unfold_experts(LoraUpdate& update, const Json& config, const llm::Config& model,
                    const std::string& source) {
  auto& [label, a, b, scale] = update;
  if (const std::string& version = config["peft_version"].text;
      version.starts_with("0.18.") || version.starts_with("0.19.0")) {
    throw gguf::Error(
        join(source, " is from PEFT ", version,
             ", whose factors of experts may be transposed; tune with 0.19.1 or later"));
  }
  const bool is_down = a.size(1) == model.expert_hidden && b.size(0) == model.width;
  const bool is_gate_up = a.size(1) == model.width && b.size(0) == 2 * model.expert_hidden;
  if (model.experts == 0 || !(is_down || is_gate_up) || a.size(0) != b.size(1) ||
      a.size(0) % model.experts != 0) {
    throw gguf::Error(join(source, ": ", in_quotes(label), " has the factors ", b.sizes(), " and ",
                           a.sizes(), ", which fit no experts of this model"));
  }
  label = label.substr(0, label.rfind(".experts")) +
          (is_down ? ".experts.down_proj" : ".experts.gate_up_proj");
  const int64_t rank = a.size(0) / model.experts;
  a = a.unflatten(0, {model.experts, rank});
  b = b.unflatten(1, {rank, model.experts}).permute({2, 0, 1});
  if (is_gate_up && model.architecture == "gpt-oss")  // whose gate and up are in turn
    b = b.unflatten(1, {model.expert_hidden, 2}).transpose(1, 2).flatten(1, 2);
}

// As PEFT's patterns see it: a module, or its weight if that was the target.
std::string target_name(const Json& config, const std::string& module) {
  std::string weight = module + ".weight";
  for (const Json& target : config["target_parameters"].items) {
    if (('.' + weight).ends_with('.' + target.text)) return weight;
  }
  return module;
}

}  // namespace

LoraUpdates read_peft(std::string_view config_text,
                      const std::map<std::string, at::Tensor>& tensors, const llm::Config& model,
                      const std::string& source) {
  const Json config = Json::parse(config_text, source + ": adapter_config.json");
  check_options(config, source);
  LoraUpdates of_modules;
  for (const auto& [key, tensor] : tensors) {
    // PEFT saves the frozen head beside an adapter for it.
    if (key.find("lm_head.base_layer.") != std::string::npos) continue;
    constexpr std::string_view kWrapper = "base_model.model.";
    const size_t start = key.starts_with(kWrapper) ? kWrapper.size() : 0;
    const std::string module =
        key.substr(start, std::min<size_t>(key.rfind(".lora_") - start, 200));
    const bool is_a = key.ends_with(".lora_A.weight");
    if ((gguf_name_of(module).empty() && !is_of_experts(module)) || tensor.dim() != 2 ||
        (!is_a && !key.ends_with(".lora_B.weight"))) {
      throw gguf::Error(
          join(source, " has the tensor ", in_quotes(key),
               "; opkiln runs only LoRA factors of linear layers and of fused experts"));
    }
    (is_a ? of_modules[module].a : of_modules[module].b) = tensor;
  }
  LoraUpdates updates;
  for (auto& [module, update] : of_modules) {
    update.label = module;
    if (!update.a.defined() || !update.b.defined())
      throw gguf::Error(join(source, ": ", in_quotes(module), " has only one of its two factors"));
    if (is_of_experts(module)) unfold_experts(update, config, model, source);
    const auto rank = double(update.a.size(-2));
    update.scale = alpha_of(config, target_name(config, update.label), source) /
                   (config["use_rslora"].number != 0 ? std::sqrt(rank) : rank);
    updates[gguf_name_of(update.label)] = update;
  }
  return updates;
}

// u64 length, a JSON object of {name: {dtype, shape, data_offsets}}, then the data.
std::map<std::string, at::Tensor> read_safetensors(const std::string& path) {
  const Mapping mapping(path);
  const std::string_view bytes = mapping.bytes();
  uint64_t length = 0;
  if (bytes.size() >= 8) std::memcpy(&length, bytes.data(), 8);
  if (length == 0 || length > bytes.size() - 8) {
    throw gguf::Error(path + (bytes.starts_with("version https://git-lfs")
                                  ? " is a Git LFS pointer"
                                  : " is cut short, or is no safetensors file"));
  }
  const std::string_view data = bytes.substr(8 + length);
  static const std::map<std::string, at::ScalarType> dtypes{
      {"F64", at::kDouble},    {"F32", at::kFloat}, {"F16", at::kHalf},
      {"BF16", at::kBFloat16}, {"I64", at::kLong},  {"U8", at::kByte}};

  std::map<std::string, at::Tensor> tensors;
  const Json header = Json::parse(bytes.substr(8, length), path + ": its header");
  for (const Json& entry : header.items) {
    if (entry.key == "__metadata__") continue;
    const auto require = [&](bool holds, std::string_view cause) {
      if (!holds) throw gguf::Error(join(path, ": tensor ", in_quotes(entry.key), cause));
    };
    const auto size_in = [&](const Json& value) {
      require(value.number >= 0 && value.number <= data.size(), " is cut short");
      return static_cast<int64_t>(value.number);
    };
    const auto dtype = dtypes.find(entry["dtype"].text);
    require(dtype != dtypes.end(), " has the dtype " + entry["dtype"].text);
    std::vector<int64_t> shape;
    double size = c10::elementSize(dtype->second);
    for (const Json& each : entry["shape"].items) size *= shape.emplace_back(size_in(each));
    const std::vector<Json>& offsets = entry["data_offsets"].items;
    require(offsets.size() == 2 && size_in(offsets[1]) - size_in(offsets[0]) == size,
            " has offsets that do not fit its shape");
    const at::Tensor raw = mapping.tensor_of(data.substr(size_in(offsets[0]), size));
    const bool is_aligned = reinterpret_cast<uintptr_t>(raw.const_data_ptr()) % 8 == 0;
    tensors[entry.key] = (is_aligned ? raw : raw.clone()).view(dtype->second).view(shape);
  }
  return tensors;
}

}  // namespace opkiln::runtime
