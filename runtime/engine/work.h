#pragma once

#include "runtime/engine/sequence.h"

namespace opkiln::runtime {

// Some neighbouring tokens of one sequence.
struct Work {
  std::shared_ptr<Sequence> sequence;
  int64_t start;
  int64_t count;
  bool draws = false;  // whether they are its last, so that a token follows

  // With recurrent layers, as opkiln::StateSlots has them.
  int slot = kNoSlot;
  int initial_slot = kNoSlot;
  int checkpoint_slot = kNoSlot;
  int64_t checkpoint = 0;
};

}  // namespace opkiln::runtime
