// Where a recurrent model's sequences start from, and where they leave snapshots.
//
// Pages alone are of no use to such a model: a prefix is shared only up to a snapshot. A sequence
// leaves one
//
//   - where its prompt parts from another, so that a third need not read their common start,
//   - a little before its prompt's end, for further samples and for a chat's next turn, and
//   - at the last full page of its reply, or with drafts at one of the last.
//
// A step with drafts leaves the state after the known tokens in the sequence's slot, and that after
// the drafts in a spare one, which takes its place if all are accepted.
#pragma once

#include "runtime/engine/states.h"
#include "runtime/engine/work.h"

namespace opkiln::runtime {

class Recurrence {
 public:
  StateManager& states() { return states_; }

  // Cuts the sequence's matched pages back to a snapshot. `common` counts the tokens that it shares
  // with the next in line. Returns false if it should wait a step, for a better one.
  bool find_start(Sequence& sequence, int64_t common, PageManager& pages);
  // Returns whether there was a slot for it.
  bool take_slot(Sequence& sequence);
  // Returns how many of the drafts that it wants can follow its known tokens in this step.
  int64_t take_spare(Sequence& sequence, int64_t wanted);
  // Gives a work its slots. It may shorten that of a prompt, since a work has one checkpoint.
  void assign(Work& work);
  // After the sequence's pages have been published.
  void publish(Sequence& sequence);
  void release(Sequence& sequence);

 private:
  int take_for_reply(const RecurrentState& state);
  void assign_with_drafts(Work& work);

  StateManager states_;
};

}  // namespace opkiln::runtime
