#include "runtime/engine/scheduler.h"

#include <opkiln/lora.h>

#include <algorithm>

#include "runtime/engine/speculation.h"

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
// What a page counts for if no layer is global, so that the index of prefixes has a bound too.
constexpr int64_t kLeastPageBytes = 4096;

int64_t common_start(const Sequence& first, const Sequence& second) {
  if (first.variant() != second.variant()) return 0;
  return std::ranges::mismatch(first.tokens, second.tokens).in1 - first.tokens.begin();
}

// Of its next work, if prompts may take `budget` more in this step.
int64_t next_count(const Sequence& sequence, int64_t budget) {
  const int64_t left = sequence.length() - sequence.computed;
  return sequence.is_decoding() ? left : std::min(left, budget);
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
  std::ranges::stable_sort(schedule.works, std::greater(),
                           [](const Work& work) { return work.drawn_row >= 0 ? 1 : work.drafts; });
  return schedule;
}

void Scheduler::go_on(Schedule& schedule, int64_t& budget, bool& has_preempted) {
  for (int64_t i = 0; i < std::ssize(running_); ++i) {
    const std::shared_ptr<Sequence> sequence = running_[i];
    if (sequence->generated() == sequence->max_tokens) continue;  // Its last token is being drawn.
    if (sequence->variant() !=
        sequence->pages.variant) {  // It has outgrown LongRoPE's short factors.
      preempt(i--);
      has_preempted = true;
      continue;
    }
    if (cache_.has_windows()) windows_.slide(sequence->window, sequence->computed);
    while (i < std::ssize(running_) && !can_take(missing(*sequence, budget))) {
      if (running_.size() == 1) {
        if (sequence->drawn_row < 0) refuse(schedule, sequence);
        has_preempted = true;
        return;
      }
      preempt(std::ssize(running_) - 1);
      has_preempted = true;
    }
    if (i == std::ssize(running_)) return;
    assign(schedule, sequence, budget);
  }
}

void Scheduler::admit(Schedule& schedule, int64_t& budget) {
  for (; !waiting_.empty() && budget > 0 && std::ssize(running_) < options_.max_batch;
       waiting_.pop_front()) {
    const std::shared_ptr<Sequence>& sequence = waiting_.front();
    if (sequence->has_ended) continue;
    if (!has_room_for_adapter(*sequence)) return;
    if (!find_start(*sequence)) return release_pages(*sequence);
    // With no pages to spare for those that run, it would soon be preempted.
    const int64_t spare = std::ssize(running_);
    const CacheSize most = cache_.size_for(sequence->length());
    const int64_t pages = most.pages - sequence->pages.published();
    const int64_t windows = std::min(pages, most.windows - sequence->window.held());
    if (!can_take(
            {.pages = pages + spare, .windows = cache_.has_windows() ? windows + spare : 0})) {
      release_pages(*sequence);
      if (running_.empty()) refuse(schedule, sequence);
      schedule.is_lopsided |= !running_.empty() && are_windows_lopsided();
      return;
    }
    if (cache_.has_states() && !take_slot(*sequence, pages + spare, schedule))
      return release_pages(*sequence);
    sequence->computed = sequence->pages.published() * kPageSize;
    sequence->drafting.computed = sequence->pages.drafted * kPageSize;
    totals_.reused_tokens += sequence->computed;
    assign(schedule, running_.emplace_back(sequence), budget);
  }
}

// For the first that waits.
bool Scheduler::find_start(Sequence& sequence) {
  // The last token is always read, since its logits are needed.
  const int64_t reusable = sequence.needs_scores() ? sequence.scored : sequence.length() - 1;
  sequence.pages = pages_.match(std::span(sequence.tokens).first(reusable), sequence.variant());
  if (!cache_.has_states() && !cache_.has_windows()) return true;
  const int64_t common = waiting_.size() > 1 ? common_start(sequence, *waiting_[1]) : 0;
  if (cache_.has_states()) return recurrence_.find_start(sequence, common, pages_);
  sequence.window = windows_.match(sequence.pages, sequence.length(), common);
  pages_.shorten(sequence.pages, sequence.window.published);
  return true;
}

void Scheduler::refuse(Schedule& schedule, const std::shared_ptr<Sequence>& sequence) const {
  const bool is_divided = cache_.size().states > 1 || cache_.size().windows > 0;
  if (is_divided && sequence->replanned_at < sequence->length()) {
    sequence->replanned_at = sequence->length();
    schedule.is_lopsided = true;
  } else {
    schedule.too_long.push_back(sequence);
  }
}

void Scheduler::assign(Schedule& schedule, const std::shared_ptr<Sequence>& sequence,
                       int64_t& budget) {
  const int64_t left = sequence->length() - sequence->computed;
  const int64_t count = next_count(*sequence, budget);
  const int64_t drafts = room_for_drafts(*sequence);
  const CacheSize more = missing(*sequence, budget, drafts);
  pages_.extend(sequence->pages, more.pages);
  windows_.extend(sequence->window, more.windows);
  if (count == 0) return;
  Work& work = schedule.works.emplace_back(Work{.sequence = sequence,
                                                .start = sequence->computed,
                                                .count = count + drafts,
                                                .is_decode = sequence->is_decoding(),
                                                .drawn_row = sequence->drawn_row,
                                                .drafts = drafts});
  if (cache_.has_states()) recurrence_.assign(work);
  work.draws = work.count - drafts == left;
  if (!work.is_decode) budget -= work.count;
  sequence->computed += work.count - drafts;
  sequence->unsettled = 0;
  totals_.computed_tokens += work.count;
  totals_.drafted_tokens += drafts;
  // Each layer writes all of a step's keys before it reads any, so this step may share them
  // already.
  publish(*sequence);
}

// Drafts take no page that another sequence may need in this step.
int64_t Scheduler::room_for_drafts(Sequence& sequence) {
  int64_t drafts = std::exchange(sequence.drafting.wanted, 0);
  if (drafts > 0) {
    CacheSize more = missing(sequence, 0, drafts);
    for (int64_t* count : {&more.pages, &more.windows})
      *count += *count > 0 ? std::ssize(running_) - 1 : 0;
    if (!can_take(more)) drafts = 0;
  }
  return cache_.has_states() ? recurrence_.take_spare(sequence, drafts) : drafts;
}

void Scheduler::accept_draft(Sequence& sequence, bool is_last) {
  ++totals_.accepted_tokens;
  ++sequence.unsettled;
  if (cache_.has_states()) {
    if (!is_last) return;
    RecurrentState& state = sequence.state;
    state.initial_slot = state.spare;
    std::swap(state.slot, state.spare);
  }
  sequence.computed += std::exchange(sequence.unsettled, 0);
}

void Scheduler::publish(Sequence& sequence) {
  const int64_t known = std::min(sequence.computed, std::ssize(sequence.tokens));
  pages_.publish(sequence.pages, std::span(sequence.tokens).first(known));
  pages_.mark_drafted(sequence.pages, sequence.drafting.computed);
  if (cache_.has_windows()) windows_.publish(sequence.window, sequence.pages);
  recurrence_.publish(sequence);
}

void Scheduler::release(Sequence& sequence) {
  publish(sequence);
  release_pages(sequence);
  recurrence_.release(sequence);
}

void Scheduler::release_pages(Sequence& sequence) {
  pages_.release(sequence.pages);
  windows_.release(sequence.window);
}

void Scheduler::preempt(int64_t place) {
  Sequence& sequence = *waiting_.emplace_front(std::move(running_[place]));
  running_.erase(running_.begin() + place);
  release(sequence);
  sequence.computed = sequence.unsettled = sequence.drafting.wanted = 0;
  sequence.drawn.clear();
  ++totals_.preemptions;
}

// Global pages are taken for all of its tokens at once, and windowed ones for its next work.
CacheSize Scheduler::missing(const Sequence& sequence, int64_t budget, int64_t drafts) const {
  // It keeps those that it took for drafts that were wrong.
  const auto beyond = [&](const std::vector<int>& pages, int64_t end) {
    return std::max<int64_t>(pages_for(end + drafts) - std::ssize(pages), 0);
  };
  const int64_t end = sequence.computed + next_count(sequence, budget);
  return {.pages = beyond(sequence.pages.pages, sequence.length()),
          .windows = cache_.has_windows() ? beyond(sequence.window.pages, end) : 0};
}

bool Scheduler::can_take(CacheSize count) {
  // A stated budget is there to be used, so with one the cache grows before it drops a prefix. If
  // it has two parts, each does so within half.
  const CacheSize before{.pages = pages_.capacity(), .windows = windows_.capacity()};
  const auto keeps_prefixes = [&](CacheSize part) {
    if (!options_.memory || !(cache_.has_states() || cache_.has_windows()))
      return options_.memory.has_value();
    return std::max(cache_.bytes_of(part), part.pages * kLeastPageBytes) <= *options_.memory / 4;
  };
  const int64_t pages =
      keeps_prefixes({.pages = before.pages}) ? pages_.empty() : pages_.available();
  const int64_t windows =
      keeps_prefixes({.windows = before.windows}) ? windows_.spare() : windows_.available();
  if ((count.pages > pages || count.windows > windows) && (!is_full_ || running_.size() <= 1)) {
    grow(count, {.pages = before.pages + count.pages - pages,
                 .windows = before.windows + count.windows - windows});
    is_full_ = pages_.capacity() == before.pages && windows_.capacity() == before.windows;
  }
  return count.pages <= pages_.available() && count.windows <= windows_.available();
}

// `pages` are those that it is about to take.
bool Scheduler::take_slot(Sequence& sequence, int64_t pages, Schedule& schedule) {
  const int64_t live = std::ssize(running_) + 1;
  if (cache_.size().states < live + (is_full_ ? 0 : snapshots_for(live) / 2)) {
    const CacheSize old = cache_.size();
    grow({pages, 1}, {});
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

// Whether one kind of page could use twice its memory, and the other has that much to spare.
bool Scheduler::are_windows_lopsided() const {
  if (!cache_.has_windows() || !is_full_) return false;
  const CacheSize size = cache_.size();
  const CacheSize more = wanted();
  const int64_t pages = used().pages + more.pages;
  const int64_t windows = used().windows + more.windows;
  return (pages >= 2 * size.pages &&
          cache_.bytes_of({.pages = -size.pages, .windows = size.windows - 2 * windows}) > 0) ||
         (windows >= 2 * size.windows &&
          cache_.bytes_of({.pages = size.pages - 2 * pages, .windows = -size.windows}) > 0);
}

int64_t Scheduler::snapshots_for(int64_t sequences) const {
  const int64_t spares = has_drafts_ ? std::min(sequences, kMaxDraftingSequences) : 0;
  return spares + (options_.memory ? std::max(2 * sequences, kLeastBudgetedSnapshots)
                                   : std::clamp(2 * sequences, kLeastSnapshots, kMostSnapshots));
}

// For want of `more`, and to at least the pages of `least` if there is room.
void Scheduler::grow(CacheSize more, CacheSize least) {
  const CacheSize held = used();
  CacheDemand demand{.needed = {held.pages + more.pages, 0, held.windows + more.windows},
                     .wanted = wanted()};
  demand.wanted.pages =
      std::max({demand.needed.pages, held.pages + demand.wanted.pages, least.pages});
  demand.wanted.windows =
      std::max({demand.needed.windows, held.windows + demand.wanted.windows, least.windows});
  if (cache_.has_states()) {
    demand.needed.states = std::max<int64_t>(std::ssize(running_) + more.states, 1);
    demand.snapshots = snapshots_for(demand.wanted.states);
  }
  grow_(demand);
  pages_.grow(cache_.size().pages);
  windows_.grow(cache_.size().windows);
  recurrence_.states().grow(cache_.size().states);
}

CacheSize Scheduler::used() const {
  return {.pages = pages_.capacity() - pages_.available(),
          .windows = windows_.capacity() - windows_.available()};
}

// The further pages and all the states of those that run, or could with more room.
CacheSize Scheduler::wanted() const {
  CacheSize size;
  int64_t beyond_windows = 0;  // pages of prompts, of which one chunk is held at a time
  int64_t left = options_.max_batch;
  const auto add = [&](const Sequence& sequence, int64_t held) {
    const int64_t more = std::min(sequence.max_tokens - sequence.generated(), kExpectedTokens);
    const int64_t pages = pages_for(sequence.length() + more);
    size.pages += pages - held;
    // A running prompt has all its global pages, and windowed ones only as far as it has been read.
    const int64_t read = sequence.window.pages.empty() && sequence.pages.pages.empty()
                             ? held
                             : std::ssize(sequence.window.pages);
    const int64_t windows = std::clamp<int64_t>(
        pages_for_window(cache_.window()) - sequence.window.held(), 0, pages - read);
    size.windows += windows;
    if (!sequence.is_decoding()) beyond_windows += pages - read - windows;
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
  size.states = cache_.has_states() ? options_.max_batch - left : 0;
  size.windows = cache_.has_windows()
                     ? size.windows + std::min(beyond_windows, (options_.chunk - 1) / kPageSize + 1)
                     : 0;
  return size;
}

bool Scheduler::has_room_for_adapter(const Sequence& sequence) const {
  if (sequence.adapter() == nullptr) return true;
  std::set<const llm::Adapter::Parts*> adapters{sequence.adapter(), nullptr};
  for (const auto& other : running_) adapters.insert(other->adapter());
  return std::ssize(adapters) - 1 <= kMaxLoraAdapters;
}

void Scheduler::restart() {
  std::erase_if(running_, has_ended);
  while (!running_.empty()) preempt(std::ssize(running_) - 1);
  for (const auto& sequence : waiting_) {
    release_pages(*sequence);
    recurrence_.release(*sequence);
    sequence->drawn_row = -1;
  }
  forget_prefixes();
}

void Scheduler::forget_prefixes() {
  pages_.forget();
  windows_.forget();
  recurrence_.states().forget();
}

void Scheduler::restart_without_pages() {
  restart();
  pages_ = {};
  windows_ = WindowManager(cache_.window());
  recurrence_ = {};
}

llm::EngineStats Scheduler::stats() const {
  llm::EngineStats stats = totals_;
  stats.running = std::ssize(running_) - std::ranges::count_if(running_, has_ended);
  stats.waiting = std::ssize(waiting_) - std::ranges::count_if(waiting_, has_ended);
  stats.pages = pages_.capacity();
  stats.used_pages = used().pages;
  return stats;
}

}  // namespace opkiln::runtime
