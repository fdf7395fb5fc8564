// Chooses each step's tokens, first come first served: one for each running reply, and then chunks
// of prompts. When pages run out the youngest sequence gives up its own, and is later read again.
#pragma once

#include <deque>

#include "runtime/engine/cache.h"
#include "runtime/engine/recurrence.h"

namespace opkiln::runtime {

struct Schedule {
  // Those whose token is still on the device come first, or else those with the most drafts.
  std::vector<Work> works;
  // Sequences that the cache cannot hold even alone.
  std::vector<std::shared_ptr<Sequence>> too_long;
  // One part of the cache is short, and another has memory that it does not need.
  bool is_lopsided = false;
};

class Scheduler {
 public:
  Scheduler(const llm::EngineOptions& options, const Cache& cache, bool has_drafts,
            std::function<void(const CacheDemand&)> grow)
      : options_(options),
        cache_(cache),
        has_drafts_(has_drafts),
        grow_(std::move(grow)),
        windows_(cache.window()) {}

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  void end(Sequence& sequence);
  Schedule next();

  // Before a token that was drawn after a draft joins the sequence.
  void accept_draft(Sequence& sequence, bool is_last);

  // Some may have ended.
  std::span<const std::shared_ptr<Sequence>> running() const { return running_; }
  // Whether one waits that could run, if there were room in the cache.
  bool is_admitting() const { return has_waiting() && std::ssize(running_) < options_.max_batch; }
  bool has_waiting() const { return !waiting_.empty(); }
  void forget_prefixes();
  // Every sequence goes back to waiting, and no page is trusted.
  void restart();
  // The same, for a cache that no longer has any pages.
  void restart_without_pages();
  llm::EngineStats stats() const;

 private:
  void go_on(Schedule& schedule, int64_t& budget, bool& has_preempted);
  void admit(Schedule& schedule, int64_t& budget);
  void assign(Schedule& schedule, const std::shared_ptr<Sequence>& sequence, int64_t& budget);
  int64_t room_for_drafts(Sequence& sequence);
  bool find_start(Sequence& sequence);
  void refuse(Schedule& schedule, const std::shared_ptr<Sequence>& sequence) const;
  void preempt(int64_t place);
  void release(Sequence& sequence);
  void release_pages(Sequence& sequence);
  void publish(Sequence& sequence);
  CacheSize missing(const Sequence& sequence, int64_t budget, int64_t drafts = 0) const;
  bool can_take(CacheSize count);
  bool take_slot(Sequence& sequence, int64_t pages, Schedule& schedule);
  bool are_windows_lopsided() const;
  int64_t snapshots_for(int64_t sequences) const;
  void grow(CacheSize more, CacheSize least);
  CacheSize used() const;
  CacheSize wanted() const;
  bool has_room_for_adapter(const Sequence& sequence) const;

  const llm::EngineOptions& options_;
  const Cache& cache_;
  bool has_drafts_;
  std::function<void(const CacheDemand&)> grow_;
  PageManager pages_;
  Recurrence recurrence_;
  WindowManager windows_;
  // Both may still have sequences that have ended.
  std::deque<std::shared_ptr<Sequence>> waiting_;
  std::vector<std::shared_ptr<Sequence>> running_;
  bool is_full_ = false;  // the cache has refused to grow in this step
  llm::EngineStats totals_;
};

}  // namespace opkiln::runtime
