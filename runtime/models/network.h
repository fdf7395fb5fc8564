// A model's structure, apart from its weights. The engine knows a model by this alone.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/pass.h"

namespace opkiln::runtime {

class Network {
 public:
  virtual ~Network() = default;

  // Adds the tokens to the caches, and returns [tokens, width], from which `logits` goes on.
  virtual at::Tensor states(const Pass& pass, const at::Tensor& tokens) const = 0;
  virtual at::Tensor logits(const Pass& pass, const at::Tensor& states) const = 0;
  // For a family that has MTP heads, from the block after its last.
  virtual std::unique_ptr<Network> make_mtp_head(Loader& loader) const {
    loader.settings.refuse(" is an MTP head, which ", config.architecture, " does not take");
  }

  llm::Config config;
  std::shared_ptr<const Network> mtp_head;  // if its own file has one

  // What it declared to its loader.
  std::string description;
  std::vector<Recipe> recipes;
  std::vector<CacheShape> caches;
  std::vector<Shape> state_shapes;
  std::map<std::string, LoraTarget> lora_targets;
};

// One for each file of this folder.
std::unique_ptr<Network> make_gemma3(Loader& loader);
std::unique_ptr<Network> make_gemma4(Loader& loader);
std::unique_ptr<Network> make_gpt_oss(Loader& loader);
std::unique_ptr<Network> make_llama(Loader& loader);
std::unique_ptr<Network> make_phi3(Loader& loader);
std::unique_ptr<Network> make_qwen2(Loader& loader);
std::unique_ptr<Network> make_qwen3(Loader& loader);
std::unique_ptr<Network> make_qwen35(Loader& loader);

// Both read no weight, and throw a gguf::Error for a model that cannot run.
std::shared_ptr<const Network> network_of(const gguf::File& file);
std::shared_ptr<const Network> network_of(Settings settings);
// From the settings of the file that has the head.
std::shared_ptr<const Network> mtp_head_of(const Network& network, Settings settings);

}  // namespace opkiln::runtime

struct opkiln::llm::Model::Parts {
  std::shared_ptr<const runtime::Network> network;
  std::vector<at::Tensor> weights;  // one for each of the network's recipes
  at::ScalarType dtype;
  std::shared_ptr<const Vocabulary> vocabulary;
  std::string path;  // where an engine finds the MTP head
};
