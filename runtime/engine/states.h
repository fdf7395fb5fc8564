// The slots of recurrent state. One belongs to each running sequence, and the others may hold
// snapshots: the state at the end of a full page, known by that page's serial number.
//
// Within a step no slot is both written and used otherwise, since the sequences run at once.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace opkiln::runtime {

inline constexpr int kNoSlot = -1;

class StateManager {
 public:
  int64_t capacity() const { return std::ssize(slots_); }
  int64_t step() const { return step_; }

  void grow(int64_t capacity) { slots_.resize(capacity); }
  void next_step() { ++step_; }

  // A slot to write in this step: an empty one, or else that of the least recently used snapshot,
  // if that was last used before the step `before`.
  int take(int64_t before);
  // That of this snapshot, unless it is gone or in use.
  int take_snapshot(uint64_t serial);
  void release(int slot) { slots_[slot].is_taken = false; }
  // Releases a slot that holds a snapshot, or will after this step.
  void publish(int slot, uint64_t serial);

  int find(uint64_t serial) const;
  bool is_being_written(int slot) const { return slots_[slot].written == step_; }
  void mark_read(int slot) { slots_[slot].used = step_; }
  void forget();

 private:
  struct Slot {
    bool is_taken = false;
    uint64_t serial = 0;  // 0 if it has no snapshot
    int64_t used = 0;     // steps
    int64_t written = 0;
  };

  int claim(int slot);

  std::vector<Slot> slots_;
  std::unordered_map<uint64_t, int> snapshots_;
  int64_t step_ = 1;
};

}  // namespace opkiln::runtime
