// What every layer keeps: pages of keys and values, slots of recurrent state, and the pages of
// windowed layers. All start empty, and grow within one budget.
#pragma once

#include <opkiln/llm/engine.h>

#include "runtime/engine/pool.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {

// No model has both states and windows. If all its layers are windowed, `pages` take no memory.
struct CacheSize {
  int64_t pages = 0;
  int64_t states = 0;
  int64_t windows = 0;

  bool operator==(const CacheSize&) const = default;
};

struct CacheDemand {
  CacheSize needed;
  CacheSize wanted;
  int64_t snapshots = 0;  // further states that would be of use
};

class Cache {
 public:
  // For activations `like` those. The networks and the options must outlive it. A `drafter` has its
  // keys in the global pages, and if it is an MTP head its state in the model's slots.
  Cache(const Network& network, const Network* drafter, at::TensorOptions like,
        const llm::EngineOptions& options);

  CacheSize size() const { return {pages_.size(), states_.size(), windows_.size()}; }
  int64_t bytes_of(CacheSize size) const {
    return size.pages * pages_.unit_bytes() + size.states * states_.unit_bytes() +
           size.windows * windows_.unit_bytes();
  }
  // The most that one sequence of so many tokens holds.
  CacheSize size_for(int64_t tokens) const;
  // The longest sequence that it can hold as it is.
  int64_t max_tokens() const;
  // What its first growth takes at least, if there is room.
  int64_t least_pages() const;
  bool has_states() const { return states_.unit_bytes() > 0; }
  bool has_windows() const { return windows_.unit_bytes() > 0; }
  int64_t window() const { return network_.config.window.value_or(0); }
  at::TensorList keys_and_values() const { return keys_and_values_; }
  at::TensorList states() const { return states_.tensors(); }
  // The drafter's.
  at::TensorList draft_keys_and_values() const { return draft_keys_and_values_; }
  at::TensorList head_states() const { return states().slice(network_.state_shapes.size()); }

  // The size to grow to. It is the present one if the budget allows no gain that is worth a copy.
  CacheSize next_size(const CacheDemand& demand) const;
  // Grows to `size`, or to less if the memory is not there after all. Addresses change.
  void grow(CacheSize size);
  void release();
  // Memory that the allocator refused may be free by now.
  void forget_refusal();

 private:
  int64_t room() const;
  CacheSize next_size_with_windows(const CacheDemand& demand) const;
  int64_t if_worthwhile(const Pool& pool, int64_t next, int64_t needed) const;
  void list_tensors();

  const Network& network_;
  const llm::EngineOptions& options_;
  at::Device device_;
  Pool pages_;
  Pool states_;
  Pool windows_;
  std::vector<at::Tensor> keys_and_values_;  // of both pools of pages, in the network's order
  at::TensorList draft_keys_and_values_;
};

}  // namespace opkiln::runtime
