#include "runtime/engine/drafter.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <opkiln/sampling.h>

#include "runtime/engine/speculation.h"
#include "runtime/models/drafters.h"

namespace opkiln::runtime {

using at::Tensor;

Drafter::Drafter(const llm::Model& drafter, const llm::EngineOptions& options, int64_t vocabulary,
                 Runner& runner)
    : model_(drafter),
      options_(options),
      vocabulary_(std::min(vocabulary, drafter.config().vocabulary)),
      runner_(runner),
      is_head_(as_mtp_head(drafter) != nullptr) {}

void Drafter::release_memory() { owners_.clear(); }

int Drafter::state_slot_of(const std::shared_ptr<Sequence>& sequence) {
  auto place = std::ranges::find(owners_, sequence,
                                 [](const Owner& owner) { return owner.sequence.lock(); });
  if (place == owners_.end()) {
    const bool is_full = std::ssize(owners_) == kMaxDraftingSequences;
    place = std::ranges::find_if(owners_, [&](const Owner& owner) {
      const std::shared_ptr<Sequence> other = owner.sequence.lock();
      return !other || other->has_ended ||
             (is_full && std::ranges::find(in_step_, other.get()) == in_step_.end());
    });
    if (place == owners_.end()) {
      runner_.grow_draft_states(2 * std::ssize(owners_) + 2);
      place = owners_.emplace(place);
    }
    *place = {sequence};
  }
  // Pages that it has found, or been given anew, have no state to go with them.
  if (std::exchange(place->computed, sequence->length()) != sequence->drafting.computed)
    sequence->drafting.computed = 0;
  return 2 * static_cast<int>(place - owners_.begin());
}

// Launches all but the last few of the tokens that the drafter has not read, and returns those.
Work Drafter::catch_up(const std::shared_ptr<Sequence>& sequence) {
  const int64_t length = sequence->length();
  if (is_head_) return {sequence, length - 1, 1, /*draws=*/true};
  const bool is_recurrent = !model_.parts().network->state_shapes.empty();
  const int slot = is_recurrent ? state_slot_of(sequence) : kNoSlot;
  int64_t& computed = sequence->drafting.computed;
  // A step that was dropped leaves it with no token to draw from.
  if (computed == length) computed = is_recurrent ? 0 : length - 1;
  while (true) {
    const int64_t left = length - computed;
    const bool is_last = left <= kMaxDecodeTokens;
    Work work{.sequence = sequence,
              .start = computed,
              .count = is_last ? left : std::min(left - 1, options_.chunk),
              .draws = is_last,
              .is_decode = is_last,
              .slot = slot,
              .initial_slot = computed == 0 ? kNoSlot : slot};
    computed += work.count;
    if (is_last) return work;
    runner_.launch_drafter({work}, {}, {});
  }
}

Tensor Drafter::launch(std::span<const Work> works) {
  in_step_.clear();
  for (const Work& work : works) in_step_.push_back(work.sequence.get());
  std::vector<Work> passes;
  std::vector<Tensor> rows;
  for (const Work& work : works) {
    if (work.drafts == 0) break;
    passes.push_back(catch_up(work.sequence));
    const StateRow& state = work.sequence->drafting.state;
    if (is_head_) rows.push_back(state.states[state.row]);
  }

  Tensor states = is_head_ ? at::stack(rows) : Tensor();
  std::vector<Tensor> drafts;
  while (!passes.empty()) {
    const Step step =
        runner_.launch_drafter(passes, drafts.empty() ? Tensor() : drafts.back(), states);
    const StepInputs& inputs = step.inputs;
    const Tensor last = inputs.last_of_each(step.states);
    if (is_head_) states = last;
    const Pass pass{.weights = model_.parts().weights, .dtype = model_.dtype()};
    drafts.push_back(sample_tokens_seeded(
        model_.parts().network->logits(pass, last).narrow(1, 0, vocabulary_), inputs.seeds(),
        inputs.offsets(), inputs.temperature(), inputs.top_k(), inputs.top_p(), inputs.min_p()));

    while (!passes.empty() && works[passes.size() - 1].drafts == std::ssize(drafts))
      passes.pop_back();
    for (int64_t row = 0; Work & next : passes) {
      next.start += std::exchange(next.count, 1);
      next.drawn_row = row++;
      next.initial_slot = next.slot;
      next.slot |= 1;  // which leaves kNoSlot as it is
    }
  }
  return at::cat(drafts);
}

}  // namespace opkiln::runtime
