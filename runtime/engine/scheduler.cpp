#include "runtime/engine/scheduler.h"

#include <opkiln/lora.h>

#include <algorithm>

namespace opkiln::runtime {
namespace {

// When the cache grows, it makes room for this much more of each reply. More would take memory for
// replies that end early, and less would grow it more often.
constexpr int64_t kExpectedTokens = 256;
// The snapshots that a recurrent model keeps beside its running sequences, without a stated budget
// and with one. Each takes as much as some thousand tokens' pages.
constexpr int64_t kLeastSnapshots = 4;
constexpr int64_t kMostSnapshots = 16;
constexpr int64_t kLeastBudgetedSnapshots = 32;

int64_t common_start(const Sequence& first, const Sequence& second) {
  if (first.adapter() != second.adapter()) return 0;
  return std::ranges::mismatch(first.tokens, second.tokens).in1 - first.tokens.begin();
}

bool has_ended(const std::shared_ptr<Sequence>& sequence) { return sequence->has_ended; }

}  // namespace

void Scheduler::end(Sequence& sequence) {
  release(sequence);
  sequence.has_ended = true;
  while (!waiting_.empty() && waiting_.front()->has_ended) waiting_.pop_front();
  while (!running_.empty() && running_.back()->has_ended) running_.pop_back();
}

Schedule Scheduler::next() {
  std::erase_if(running_, has_ended);
  is_full_ = false;
  recurrence_.states().next_step();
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
        if (sequence->drawn_row < 0) refuse(schedule, sequence);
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
    if (!find_start(*sequence)) return pages_.release(sequence->pages);
    const int64_t missing = pages_for(sequence->length()) - sequence->pages.published();
    // With no pages to spare for those that run, it would soon be preempted.
    const int64_t pages = missing + std::ssize(running_);
    if (!can_take(pages)) {
      pages_.release(sequence->pages);
      if (running_.empty()) refuse(schedule, sequence);
      return;
    }
    if (cache_.has_states() && !take_slot(*sequence, pages, schedule))
      return pages_.release(sequence->pages);
    sequence->computed = sequence->pages.published() * kPageSize;
    totals_.reused_tokens += sequence->computed;
    pages_.extend(sequence->pages, missing);
    assign(schedule, running_.emplace_back(sequence), budget);
  }
}

// For the first that waits.
bool Scheduler::find_start(Sequence& sequence) {
  // The last token is always read, since its logits are needed.
  const int64_t reusable = sequence.needs_scores() ? sequence.scored : sequence.length() - 1;
  sequence.pages = pages_.match(std::span(sequence.tokens).first(reusable),
                                sequence.adapter() ? sequence.adapter()->serial : 0);
  return !cache_.has_states() ||
         recurrence_.find_start(
             sequence, waiting_.size() > 1 ? common_start(sequence, *waiting_[1]) : 0, pages_);
}

void Scheduler::refuse(Schedule& schedule, const std::shared_ptr<Sequence>& sequence) const {
  if (cache_.size().states > 1 && sequence->replanned_at < sequence->length()) {
    sequence->replanned_at = sequence->length();
    schedule.is_lopsided = true;
  } else {
    schedule.too_long.push_back(sequence);
  }
}

void Scheduler::assign(Schedule& schedule, const std::shared_ptr<Sequence>& sequence,
                       int64_t& budget) {
  const int64_t left = sequence->length() - sequence->computed;
  const bool is_decode = left == 1 && sequence->generated() > 0;
  const int64_t count = is_decode ? 1 : std::min(left, budget);
  if (count == 0) return;
  Work& work = schedule.works.emplace_back(Work{sequence, sequence->computed, count});
  if (cache_.has_states()) recurrence_.assign(work, is_decode);
  work.draws = work.count == left;
  if (!is_decode) budget -= work.count;
  sequence->computed += work.count;
  totals_.computed_tokens += work.count;
  // Each layer writes all of a step's keys before it reads any, so this step may share them
  // already.
  publish(*sequence);
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known = std::min(sequence.computed, std::ssize(sequence.tokens));
  pages_.publish(sequence.pages, std::span(sequence.tokens).first(known));
  recurrence_.publish(sequence);
}

void Scheduler::release(Sequence& sequence) {
  publish(sequence);
  pages_.release(sequence.pages);
  recurrence_.release(sequence);
}

void Scheduler::preempt_youngest() {
  Sequence& youngest = *waiting_.emplace_front(std::move(running_.back()));
  running_.pop_back();
  release(youngest);
  youngest.computed = 0;
  ++totals_.preemptions;
}

bool Scheduler::can_take(int64_t count) {
  // A stated budget is there to be used, so with one the cache grows before it drops a prefix. With
  // recurrent layers, that leaves half for their states.
  const bool keeps_prefixes =
      options_.memory &&
      (!cache_.has_states() || cache_.bytes_of({4 * pages_.capacity()}) <= *options_.memory);
  const bool is_short = count > (keeps_prefixes ? pages_.empty() : pages_.available());
  if (is_short && (!is_full_ || running_.size() <= 1)) {
    const int64_t before = pages_.capacity();
    grow(count, 0);
    is_full_ = pages_.capacity() == before;
  }
  return count <= pages_.available();
}

// `pages` are those that it is about to take.
bool Scheduler::take_slot(Sequence& sequence, int64_t pages, Schedule& schedule) {
  const int64_t live = std::ssize(running_) + 1;
  if (cache_.size().states < live + (is_full_ ? 0 : snapshots_for(live) / 2)) {
    const CacheSize old = cache_.size();
    grow(pages, 1);
    is_full_ = cache_.size() == old;
  }
  if (recurrence_.take_slot(sequence)) return true;
  const CacheSize before = cache_.size();
  if (before.states >= live) return false;  // This step reads or writes those that are not taken.
  const CacheSize more = wanted();
  const int64_t of_use =
      std::max(before.pages - pages_.available() + more.pages, cache_.least_pages());
  schedule.is_lopsided = more.states >= 2 * before.states && before.pages > 2 * of_use &&
                         cache_.bytes_of({before.pages - 2 * of_use, -before.states}) >= 0;
  return false;
}

int64_t Scheduler::snapshots_for(int64_t sequences) const {
  return options_.memory ? std::max(2 * sequences, kLeastBudgetedSnapshots)
                         : std::clamp(2 * sequences, kLeastSnapshots, kMostSnapshots);
}

// For want of so many more pages, or of one more state beside them.
void Scheduler::grow(int64_t pages, int64_t states) {
  const int64_t used = pages_.capacity() - pages_.available();
  CacheDemand demand{.needed = {used + pages}, .wanted = wanted()};
  demand.wanted.pages = std::max(used + std::max(pages, demand.wanted.pages),
                                 states == 0 ? pages_.capacity() + 1 : 0);
  if (cache_.has_states()) {
    demand.needed.states = std::max<int64_t>(std::ssize(running_) + states, 1);
    demand.snapshots = snapshots_for(demand.wanted.states);
  }
  grow_(demand);
  pages_.grow(cache_.size().pages);
  recurrence_.states().grow(cache_.size().states);
}

// The further pages and all the states of those that run, or could with more room.
CacheSize Scheduler::wanted() const {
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
    add(sequence, before == nullptr ? std::ssize(sequence.pages.pages)
                                    : common_start(sequence, *before) / kPageSize);
    before = &sequence;
  }
  return {pages, cache_.has_states() ? options_.max_batch - left : 0};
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
    recurrence_.release(*sequence);
    sequence->drawn_row = -1;
  }
  forget_prefixes();
}

void Scheduler::forget_prefixes() {
  pages_.forget();
  recurrence_.states().forget();
}

void Scheduler::restart_without_pages() {
  restart();
  pages_ = {};
  recurrence_ = {};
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
