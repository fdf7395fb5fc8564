#include "runtime/models/network.h"

#include <opkiln/build.h>

#include <filesystem>

namespace opkiln {
namespace {

void take_declarations(runtime::Network& network, runtime::Loader& loader) {
  network.recipes = std::move(loader.recipes);
  network.caches = std::move(loader.caches);
  network.state_shapes = std::move(loader.states);
  network.lora_targets = std::move(loader.lora_targets);
}

}  // namespace

std::shared_ptr<const runtime::Network> runtime::mtp_head_of(const Network& network,
                                                             Settings settings) {
  Loader loader(std::move(settings));
  loader.recipes = network.recipes;
  std::shared_ptr<Network> head = network.make_mtp_head(loader);
  take_declarations(*head, loader);
  return head;
}

std::shared_ptr<const runtime::Network> runtime::network_of(Settings settings) {
  static const std::map<std::string, std::unique_ptr<Network> (*)(Loader&)> makers{
      {"gemma3", make_gemma3},    {"gemma4", make_gemma4},  {"gpt-oss", make_gpt_oss},
      {"llama", make_llama},      {"mistral3", make_llama}, {"phi3", make_phi3},
      {"qwen2", make_qwen2},      {"qwen3", make_qwen3},    {"qwen35", make_qwen35},
      {"qwen35moe", make_qwen35}, {"qwen3moe", make_qwen3}, {"qwen3vl", make_qwen3},
      {"qwen3vlmoe", make_qwen3}};
  const auto maker = makers.find(settings.architecture());
  if (maker == makers.end()) {
    std::string names;
    for (const auto& [name, make] : makers) names += (names.empty() ? "" : ", ") + name;
    settings.refuse(" has architecture ", in_quotes(settings.architecture()), "; opkiln runs ",
                    names);
  }
  Loader loader(std::move(settings));
  std::shared_ptr<Network> network = maker->second(loader);
  loader.settings.check_all_used();
  network->description = loader.settings.to_text();
  take_declarations(*network, loader);
  if (loader.settings.count("nextn_predict_layers", 0) > 0) {
    try {
      network->mtp_head = mtp_head_of(*network, std::move(loader.settings));
    } catch (const gguf::Error&) {  // NOLINT(bugprone-empty-catch)
      // Some files have the key and not all of the block. A head changes no token, so they run.
    }
  }
  return network;
}

std::shared_ptr<const runtime::Network> runtime::network_of(const gguf::File& file) {
  std::shared_ptr<const Network> network = network_of(Settings::of(file));
  for (const gguf::TensorInfo* tensor : file.tensors())
    check_has_kernels(file.path(), tensor->name, tensor->type);
  return network;
}

namespace llm {

Model Model::load(const std::string& path, at::Device device, std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_VALUE(device.is_cpu() || (device.is_cuda() && has_cuda()),
                    "this build of opkiln cannot run a model on ", device);
  const gguf::File file(path);
  Parts parts{.network = runtime::network_of(file),
              .dtype = dtype.value_or(device.is_cpu() ? at::kFloat : at::kBFloat16),
              .vocabulary = std::make_shared<Vocabulary>(file.header()),
              .path = std::filesystem::absolute(path)};
  for (const runtime::Recipe& recipe : parts.network->recipes)
    parts.weights.push_back(recipe.make(file, at::dtype(parts.dtype).device(device)));
  return Model(std::move(parts));
}

Model::Model(Parts parts) : parts_(std::make_shared<Parts>(std::move(parts))) {
  TORCH_CHECK_VALUE(dtype() == at::kFloat || dtype() == at::kHalf || dtype() == at::kBFloat16,
                    "a model's dtype must be float32, float16 or bfloat16, but is ", dtype());
}

const Config& Model::config() const { return parts_->network->config; }

const Vocabulary& Model::vocabulary() const { return *parts_->vocabulary; }

at::Device Model::device() const { return parts_->weights[0].device(); }

at::ScalarType Model::dtype() const { return parts_->dtype; }

}  // namespace llm
}  // namespace opkiln
