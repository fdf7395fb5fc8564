#include "runtime/engine/recurrence.h"

namespace opkiln::runtime {
namespace {

// A chat template may write the last few tokens of a prompt differently once a reply follows them,
// as Qwen's does with <think>.
constexpr int64_t kUnsettledTokens = 8;
// A snapshot where two prompts part costs one step, and has to save more than that.
constexpr int64_t kLeastSavedTokens = 2 * kPageSize;
// Steps with drafts seldom start at the end of a page. So far past a snapshot, they stop at one.
constexpr int64_t kMaxSnapshotLag = 4 * kPageSize;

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
                    .snapshot = end,
                    .fork = fork - kept * kPageSize >= kLeastSavedTokens ? fork : 0,
                    .prompt_end = end,
                    .admitted = states_.step()};
  return true;
}

bool Recurrence::take_slot(Sequence& sequence) {
  sequence.state.slot = states_.take(states_.step());
  return sequence.state.slot != kNoSlot;
}

int64_t Recurrence::take_spare(Sequence& sequence, int64_t wanted) {
  RecurrentState& state = sequence.state;
  if (state.spare != kNoSlot) states_.release(std::exchange(state.spare, kNoSlot));
  if (sequence.computed - state.snapshot >= kMaxSnapshotLag)
    wanted = std::min(wanted, whole_pages(sequence.computed) + kPageSize - sequence.length());
  if (wanted > 0) state.spare = states_.take(states_.step());
  return state.spare == kNoSlot ? 0 : wanted;
}

// A reply moves its snapshot along. It displaces none that may be of a sequence beside it.
int Recurrence::take_for_reply(const RecurrentState& state) {
  const int slot = states_.take_snapshot(state.reply_serial);
  return slot == kNoSlot ? states_.take(state.admitted) : slot;
}

void Recurrence::assign_with_drafts(Work& work) {
  RecurrentState& state = work.sequence->state;
  work.initial_slot = state.initial_slot;
  // At the end of a page, the slot that it starts from stays behind as a snapshot.
  if (work.start % kPageSize == 0 && work.start > state.snapshot) {
    state.snapshot = work.start;
    if (const int slot = take_for_reply(state); slot != kNoSlot) {
      state.unpublished = {std::exchange(state.slot, slot), work.start / kPageSize, true};
      states_.mark_read(state.unpublished.slot);
    }
  }
  work.slot = state.spare;
  work.checkpoint_slot = state.initial_slot = state.slot;
  work.checkpoint = work.count - work.drafts;
}

void Recurrence::assign(Work& work) {
  if (work.drafts > 0) return assign_with_drafts(work);
  const bool is_decode = work.is_decode;
  RecurrentState& state = work.sequence->state;
  work.slot = state.slot;
  work.initial_slot = std::exchange(state.initial_slot, state.slot);
  const int64_t end = work.start + work.count;
  const int64_t place = is_decode                 ? whole_pages(end)
                        : state.fork > work.start ? state.fork
                                                  : state.prompt_end;
  if (place <= work.start || place > end) return;

  if (is_decode) state.snapshot = place;
  const int slot = is_decode ? take_for_reply(state) : states_.take(states_.step());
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
  for (const int slot :
       {sequence.state.slot, sequence.state.spare, sequence.state.unpublished.slot}) {
    if (slot != kNoSlot) states_.release(slot);
  }
  sequence.state = {};
}

}  // namespace opkiln::runtime
