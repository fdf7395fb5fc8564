#include "runtime/engine/recurrence.h"

namespace opkiln::runtime {
namespace {

// A chat template may write the last few tokens of a prompt differently once a reply follows them,
// as Qwen's does with <think>.
constexpr int64_t kUnsettledTokens = 8;
// A snapshot where two prompts part costs one step, and has to save more than that.
constexpr int64_t kLeastSavedTokens = 2 * kPageSize;

int64_t whole_pages(int64_t tokens) { return std::max<int64_t>(tokens, 0) / kPageSize * kPageSize; }

}  // namespace

bool Recurrence::find_start(Sequence& sequence, int64_t common, PageManager& pages) {
  const std::vector<uint64_t>& serials = sequence.pages.serials;
  const int64_t known = std::ssize(serials) * kPageSize;
  int64_t kept = std::ssize(serials);
  int slot = kNoSlot;
  while (kept > 0 && (slot = states_.find(serials[kept - 1])) == kNoSlot) --kept;
  if (slot != kNoSlot) {
    if (states_.is_being_written(slot)) return false;
    states_.mark_read(slot);
  }
  pages.shorten(sequence.pages, kept);

  const int64_t end = whole_pages(sequence.length() - kUnsettledTokens);
  const int64_t fork = std::min(whole_pages(std::max(known, common)), end);
  sequence.state = {.initial_slot = slot,
                    .fork = fork - kept * kPageSize >= kLeastSavedTokens ? fork : 0,
                    .prompt_end = end,
                    .admitted = states_.step()};
  return true;
}

bool Recurrence::take_slot(Sequence& sequence) {
  sequence.state.slot = states_.take(states_.step());
  return sequence.state.slot != kNoSlot;
}

void Recurrence::assign(Work& work, bool is_decode) {
  RecurrentState& state = work.sequence->state;
  work.slot = state.slot;
  work.initial_slot = std::exchange(state.initial_slot, state.slot);
  const int64_t end = work.start + work.count;
  const int64_t place = is_decode                 ? whole_pages(end)
                        : state.fork > work.start ? state.fork
                                                  : state.prompt_end;
  if (place <= work.start || place > end) return;

  // A reply moves its snapshot along. It displaces none that may be of a sequence beside it.
  int slot = is_decode ? states_.take_snapshot(state.reply_serial) : kNoSlot;
  if (slot == kNoSlot) slot = states_.take(is_decode ? state.admitted : states_.step());
  if (slot == kNoSlot) return;
  work.checkpoint_slot = slot;
  work.checkpoint = place - work.start;
  if (place < state.prompt_end && state.prompt_end <= end) work.count = work.checkpoint;
  state.unpublished = {slot, place / kPageSize, is_decode};
}

void Recurrence::publish(Sequence& sequence) {
  RecurrentState& state = sequence.state;
  const auto [slot, pages, is_of_reply] = state.unpublished;
  if (slot == kNoSlot || pages > std::ssize(sequence.pages.serials)) return;
  const uint64_t serial = sequence.pages.serials[pages - 1];
  states_.publish(slot, serial);
  if (is_of_reply) state.reply_serial = serial;
  state.unpublished = {};
}

void Recurrence::release(Sequence& sequence) {
  for (const int slot : {sequence.state.slot, sequence.state.unpublished.slot}) {
    if (slot != kNoSlot) states_.release(slot);
  }
  sequence.state = {};
}

}  // namespace opkiln::runtime
