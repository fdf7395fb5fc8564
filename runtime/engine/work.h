#pragma once

#include "runtime/engine/sequence.h"

namespace opkiln::runtime {

// Some neighbouring tokens of one sequence.
struct Work {
  std::shared_ptr<Sequence> sequence;
  int64_t start;
  int64_t count;
  bool draws = false;  // whether they are its last, so that a token follows
  bool is_decode = false;
  int64_t drawn_row = -1;  // where its one token is on the device, if the host does not know it
  // The last so many of its tokens are drafts, and a token is drawn after each of them too.
  int64_t drafts = 0;
  std::vector<int64_t> draft_tokens;  // once the host knows them

  // With recurrent layers, as opkiln::StateSlots has them.
  int slot = kNoSlot;
  int initial_slot = kNoSlot;
  int checkpoint_slot = kNoSlot;
  int64_t checkpoint = 0;
};

}  // namespace opkiln::runtime
