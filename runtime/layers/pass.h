// What a call of the network gives each of its layers.
#pragma once

#include <opkiln/linear_attention.h>

#include "runtime/gguf/loader.h"

namespace opkiln::runtime {

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Where the tokens stand. They are laid end to end, sequence after sequence.
struct Batch {
  // As recurrent layers take [tokens, width] and their slots.
  at::Tensor by_sequence(const at::Tensor& x) const {
    return cu_seqlens_q.defined() ? x : x.view_symint({lengths.sym_size(0), -1, x.sym_size(1)});
  }
  StateSlots slots_of_states() const {
    return {state_slots, if_defined(cu_seqlens_q), initial_slots, if_defined(checkpoints)};
  }

  at::Tensor positions;   // [tokens]
  at::Tensor slots;       // [tokens]
  at::Tensor page_table;  // [sequences, pages]
  at::Tensor lengths;     // [sequences], the new tokens included
  // [sequences + 1]. Without it, every sequence has equally many new tokens.
  at::Tensor cu_seqlens_q;
  std::optional<int64_t> max_queries;

  // [tokens]. With these, attention takes each token as a sequence, and the tables have a row for
  // each.
  at::Tensor token_lengths;

  // For windowed layers, if they have pages of their own.
  at::Tensor window_slots;
  at::Tensor window_table;

  // [tokens]: the positions in sequences that take LongRoPE's long factors, and 0 in the others.
  // Undefined if there are none.
  at::Tensor long_positions;
  // [tokens, 1, 1], if the network scales its queries by their positions.
  at::Tensor query_scales;

  // For recurrent layers, as opkiln::StateSlots has them. There may be no checkpoints.
  at::Tensor state_slots;
  at::Tensor initial_slots;
  at::Tensor checkpoints;
};

// One adapter's factors for one site: the update is x * a^T * b^T. Those of experts have a
// leading dimension.
struct LoraFactors {
  at::Tensor a;
  at::Tensor b;
};

// The adapters in use, each with its factors for every site.
struct LoraBatch {
  std::vector<const std::vector<LoraFactors>*> adapters;
  at::Tensor ids;  // each token's place in `adapters`, or -1. Without it, all have the first.
};

struct Pass {
  const at::Tensor& operator[](Weight weight) const { return weights[weight.index]; }
  const at::Tensor& operator[](StatePlace place) const { return states[place.index]; }
  const at::Tensor& keys(CachePlace place) const { return caches[2 * size_t(place.index)]; }
  const at::Tensor& values(CachePlace place) const { return caches[2 * size_t(place.index) + 1]; }

  at::TensorList weights;
  at::ScalarType dtype;
  at::TensorList caches;  // K and V for each CacheShape in turn
  at::TensorList states;
  Batch batch;
  LoraBatch lora;
  at::Tensor previous_states;  // for an MTP head: [tokens, width], each of the token before
};

}  // namespace opkiln::runtime
