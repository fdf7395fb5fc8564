#include "runtime/engine/scheduler.h"

#include <opkiln/lora.h>

#include <algorithm>

namespace opkiln::runtime {
namespace {

// When the cache grows, it makes room for this much more of each reply. More would take memory for
// replies that end early, and less would grow it more often.
constexpr int64_t kExpectedTokens = 256;

bool has_ended(const std::shared_ptr<Sequence>& sequence) { return sequence->has_ended; }

}  // namespace

void Scheduler::end(Sequence& sequence) {
  publish(sequence);
  pages_.release(sequence.pages);
  sequence.has_ended = true;
  while (!waiting_.empty() && waiting_.front()->has_ended) waiting_.pop_front();
  while (!running_.empty() && running_.back()->has_ended) running_.pop_back();
}

Schedule Scheduler::next() {
  std::erase_if(running_, has_ended);
  is_full_ = false;
  Schedule schedule;
  int64_t budget = options_.chunk;
  bool has_preempted = false;
  go_on(schedule, budget, has_preempted);
  if (!has_preempted) admit(schedule, budget);
  std::stable_partition(schedule.works.begin(), schedule.works.end(),
                        [](const Work& work) { return work.sequence->drawn_row >= 0; });
  return schedule;
}

void Scheduler::go_on(Schedule& schedule, int64_t& budget, bool& has_preempted) {
  for (size_t i = 0; i < running_.size(); ++i) {
    const std::shared_ptr<Sequence> sequence = running_[i];
    if (sequence->generated() == sequence->max_tokens) continue;  // Its last token is being drawn.
    const int64_t missing = pages_for(sequence->length()) - std::ssize(sequence->pages.pages);
    while (i < running_.size() && !can_take(missing)) {
      if (running_.size() == 1) {
        if (sequence->drawn_row < 0) schedule.too_long.push_back(sequence);
        has_preempted = true;
        return;
      }
      preempt_youngest();
      has_preempted = true;
    }
    if (i == running_.size()) return;
    pages_.extend(sequence->pages, missing);
    assign(schedule, sequence, budget);
  }
}

void Scheduler::admit(Schedule& schedule, int64_t& budget) {
  for (; !waiting_.empty() && budget > 0 && std::ssize(running_) < options_.max_batch;
       waiting_.pop_front()) {
    const std::shared_ptr<Sequence>& sequence = waiting_.front();
    if (sequence->has_ended) continue;
    if (!has_room_for_adapter(*sequence)) return;
    // The last token is always read, since its logits are needed.
    const int64_t reusable = sequence->needs_scores() ? sequence->scored : sequence->length() - 1;
    sequence->pages = pages_.match(std::span(sequence->tokens).first(reusable),
                                   sequence->adapter() ? sequence->adapter()->serial : 0);
    const int64_t missing = pages_for(sequence->length()) - sequence->pages.published;
    // With no pages to spare for those that run, it would soon be preempted.
    if (!can_take(missing + std::ssize(running_))) {
      pages_.release(sequence->pages);
      if (running_.empty()) schedule.too_long.push_back(sequence);
      return;
    }
    sequence->computed = sequence->pages.published * kPageSize;
    totals_.reused_tokens += sequence->computed;
    pages_.extend(sequence->pages, missing);
    assign(schedule, running_.emplace_back(sequence), budget);
  }
}

void Scheduler::assign(Schedule& schedule, const std::shared_ptr<Sequence>& sequence,
                       int64_t& budget) {
  const int64_t left = sequence->length() - sequence->computed;
  const bool is_decode = left == 1 && sequence->generated() > 0;
  const int64_t count = is_decode ? 1 : std::min(left, budget);
  if (count == 0) return;
  if (!is_decode) budget -= count;
  schedule.works.push_back({sequence, sequence->computed, count, count == left});
  sequence->computed += count;
  totals_.computed_tokens += count;
  // Each layer writes all of a step's keys before it reads any, so this step may share them
  // already.
  publish(*sequence);
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known = std::min(sequence.computed, std::ssize(sequence.tokens));
  pages_.publish(sequence.pages, std::span(sequence.tokens).first(known));
}

void Scheduler::preempt_youngest() {
  Sequence& youngest = *waiting_.emplace_front(std::move(running_.back()));
  running_.pop_back();
  publish(youngest);
  pages_.release(youngest.pages);
  youngest.computed = 0;
  ++totals_.preemptions;
}

bool Scheduler::can_take(int64_t count) {
  // A stated budget is there to be used, so with one the cache grows before it drops a prefix.
  const bool is_short = count > (options_.memory ? pages_.empty() : pages_.available());
  if (is_short && (!is_full_ || running_.size() <= 1)) {
    const int64_t before = pages_.capacity();
    const int64_t used = before - pages_.available();
    pages_.grow(grow_(used + count, used + std::max(count, pages_wanted())));
    is_full_ = pages_.capacity() == before;
  }
  return count <= pages_.available();
}

int64_t Scheduler::pages_wanted() const {
  int64_t pages = 0;
  int64_t left = options_.max_batch;
  const auto add = [&](const Sequence& sequence, int64_t held) {
    const int64_t more = std::min(sequence.max_tokens - sequence.generated(), kExpectedTokens);
    pages += pages_for(sequence.length() + more) - held;
    --left;
  };
  for (const auto& sequence : running_) add(*sequence, std::ssize(sequence->pages.pages));
  const Sequence* before = nullptr;
  for (auto next = waiting_.begin(); next != waiting_.end() && left > 0; ++next) {
    const Sequence& sequence = **next;
    // Neighbours' common start stands for all that will be shared.
    int64_t held = std::ssize(sequence.pages.pages);
    if (before != nullptr && before->adapter() == sequence.adapter()) {
      held =
          (std::ranges::mismatch(sequence.tokens, before->tokens).in1 - sequence.tokens.begin()) /
          kPageSize;
    }
    add(sequence, held);
    before = &sequence;
  }
  return pages;
}

bool Scheduler::has_room_for_adapter(const Sequence& sequence) const {
  if (sequence.adapter() == nullptr) return true;
  std::set<const llm::Adapter::Parts*> adapters{sequence.adapter(), nullptr};
  for (const auto& other : running_) adapters.insert(other->adapter());
  return std::ssize(adapters) - 1 <= kMaxLoraAdapters;
}

void Scheduler::restart() {
  std::erase_if(running_, has_ended);
  while (!running_.empty()) preempt_youngest();
  for (const auto& sequence : waiting_) {
    pages_.release(sequence->pages);
    sequence->drawn_row = -1;
  }
  pages_.forget();
}

void Scheduler::restart_without_pages() {
  restart();
  pages_ = {};
}

llm::EngineStats Scheduler::stats() const {
  llm::EngineStats stats = totals_;
  stats.running = std::ssize(running_) - std::ranges::count_if(running_, has_ended);
  stats.waiting = std::ssize(waiting_) - std::ranges::count_if(waiting_, has_ended);
  stats.pages = pages_.capacity();
  stats.used_pages = pages_.capacity() - pages_.available();
  return stats;
}

}  // namespace opkiln::runtime
