// What a call of the network gives each of its layers.
#pragma once

#include "runtime/gguf/loader.h"

namespace opkiln::runtime {

// Where the tokens stand. They are laid end to end, sequence after sequence.
struct Batch {
  at::Tensor positions;   // [tokens]
  at::Tensor slots;       // [tokens]
  at::Tensor page_table;  // [sequences, pages]
  at::Tensor lengths;     // [sequences], the new tokens included
  // [sequences + 1]. Without it, every sequence has equally many new tokens.
  at::Tensor cu_seqlens_q;
  std::optional<int64_t> max_queries;
};

// One adapter's factors for one site: the update is x * a^T * b^T.
struct LoraFactors {
  at::Tensor a;
  at::Tensor b;
};

// The adapters in use, each with its factors for every site.
struct LoraBatch {
  std::vector<const std::vector<LoraFactors>*> adapters;
  at::Tensor ids;  // each token's place in `adapters`, or -1. Without it, all have the first.
};

// The state that a layer keeps for each token: paged keys and values.
struct CacheShape {
  int64_t kv_heads;
  int64_t head_dim;
};

struct Pass {
  const at::Tensor& operator[](Weight weight) const { return weights[weight.index]; }

  at::TensorList weights;
  at::ScalarType dtype;
  at::TensorList caches;  // K and V for each CacheShape in turn
  Batch batch;
  LoraBatch lora;
};

}  // namespace opkiln::runtime
