// What every layer keeps: pages of keys and values, and slots of recurrent state. Both start empty,
// and grow within one budget.
#pragma once

#include "runtime/engine/pool.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {

struct CacheSize {
  int64_t pages = 0;
  int64_t states = 0;

  bool operator==(const CacheSize&) const = default;
};

struct CacheDemand {
  CacheSize needed;
  CacheSize wanted;
  int64_t snapshots = 0;  // further states that would be of use
};

class Cache {
 public:
  Cache(llm::Model model, std::optional<int64_t> budget);

  CacheSize size() const { return {pages_.size(), states_.size()}; }
  int64_t bytes_of(CacheSize size) const {
    return size.pages * pages_.unit_bytes() + size.states * states_.unit_bytes();
  }
  // What its first growth takes at least, if there is room.
  int64_t least_pages() const;
  bool has_states() const { return states_.unit_bytes() > 0; }
  at::TensorList keys_and_values() const { return pages_.tensors(); }
  at::TensorList states() const { return states_.tensors(); }

  // The size to grow to. It is the present one if the budget allows no gain that is worth a copy.
  CacheSize next_size(const CacheDemand& demand) const;
  // Grows to `size`, or to less if the memory is not there after all. Addresses change.
  void grow(CacheSize size);
  void release();
  // Memory that the allocator refused may be free by now.
  void forget_refusal();

 private:
  int64_t room() const;

  llm::Model model_;
  std::optional<int64_t> budget_;
  Pool pages_;
  Pool states_;
};

}  // namespace opkiln::runtime
