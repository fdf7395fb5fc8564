#include "runtime/engine/states.h"

namespace opkiln::runtime {

int StateManager::take(int64_t before) {
  int oldest = kNoSlot;
  for (int number = 0; number < capacity(); ++number) {
    const Slot& slot = slots_[number];
    if (slot.is_taken || slot.used == step_) continue;
    if (slot.serial == 0) return claim(number);
    if (slot.used < (oldest == kNoSlot ? before : slots_[oldest].used)) oldest = number;
  }
  return oldest == kNoSlot ? kNoSlot : claim(oldest);
}

int StateManager::take_snapshot(uint64_t serial) {
  const int slot = find(serial);
  return slot == kNoSlot || slots_[slot].used == step_ ? kNoSlot : claim(slot);
}

int StateManager::claim(int slot) {
  snapshots_.erase(slots_[slot].serial);
  slots_[slot] = {.is_taken = true, .used = step_, .written = step_};
  return slot;
}

void StateManager::publish(int slot, uint64_t serial) {
  if (snapshots_.emplace(serial, slot).second) slots_[slot].serial = serial;
  release(slot);
}

int StateManager::find(uint64_t serial) const {
  const auto found = snapshots_.find(serial);
  return found == snapshots_.end() ? kNoSlot : found->second;
}

void StateManager::forget() {
  for (const auto& [serial, slot] : snapshots_) slots_[slot].serial = 0;
  snapshots_.clear();
}

}  // namespace opkiln::runtime
