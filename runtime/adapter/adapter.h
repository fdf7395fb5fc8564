#pragma once

#include <opkiln/llm/adapter.h>

#include "runtime/models/network.h"

struct opkiln::llm::Adapter::Parts {
  uint64_t serial;  // no other adapter has it, and it is not 0
  std::shared_ptr<const runtime::Network> network;
  std::vector<runtime::LoraFactors> sites;
};

namespace opkiln::runtime {

// One matrix's update, scale * b * a, as an adapter's file has it. Factors of experts have a
// leading dimension.
struct LoraUpdate {
  std::string label;  // its name there
  at::Tensor a;
  at::Tensor b;
  double scale = 1;
};

// By the names of the model's tensors.
using LoraUpdates = std::map<std::string, LoraUpdate>;

LoraUpdates read_peft(std::string_view config, const std::map<std::string, at::Tensor>& tensors,
                      const llm::Config& model, const std::string& source);
std::map<std::string, at::Tensor> read_safetensors(const std::string& path);

// A folder of PEFT's as the tensors of llama.cpp's adapter for `file`, with the scale in each B.
std::map<std::string, at::Tensor> gguf_factors(const Network& network, const gguf::File& file,
                                               const std::string& folder);

}  // namespace opkiln::runtime
