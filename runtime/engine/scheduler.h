// Chooses each step's tokens, first come first served: one for each running reply, and then chunks
// of prompts. When pages run out the youngest sequence gives up its own, and is later read again.
#pragma once

#include <deque>

#include "runtime/engine/sequence.h"

namespace opkiln::runtime {

// Some neighbouring tokens of one sequence.
struct Work {
  std::shared_ptr<Sequence> sequence;
  int64_t start;
  int64_t count;
  bool draws;  // whether they are its last, so that a token follows
};

struct Schedule {
  // Those whose token is still on the device come first.
  std::vector<Work> works;
  // Sequences that the cache cannot hold even alone.
  std::vector<std::shared_ptr<Sequence>> too_long;
};

class Scheduler {
 public:
  // Given the pages that are needed and those that are wanted, it returns how many the cache has.
  using Grow = std::function<int64_t(int64_t needed, int64_t wanted)>;

  Scheduler(const llm::EngineOptions& options, Grow grow)
      : options_(options), grow_(std::move(grow)) {}

  void add(std::shared_ptr<Sequence> sequence) { waiting_.push_back(std::move(sequence)); }
  void end(Sequence& sequence);
  Schedule next();

  bool has_waiting() const { return !waiting_.empty(); }
  void forget_prefixes() { pages_.forget(); }
  // Every sequence goes back to waiting, and no page is trusted.
  void restart();
  // The same, for a cache that no longer has any pages.
  void restart_without_pages();
  llm::EngineStats stats() const;

 private:
  void go_on(Schedule& schedule, int64_t& budget, bool& has_preempted);
  void admit(Schedule& schedule, int64_t& budget);
  void assign(Schedule& schedule, const std::shared_ptr<Sequence>& sequence, int64_t& budget);
  void preempt_youngest();
  void publish(Sequence& sequence);
  bool can_take(int64_t count);
  int64_t pages_wanted() const;
  bool has_room_for_adapter(const Sequence& sequence) const;

  const llm::EngineOptions& options_;
  Grow grow_;
  PageManager pages_;
  // Both may still have sequences that have ended.
  std::deque<std::shared_ptr<Sequence>> waiting_;
  std::vector<std::shared_ptr<Sequence>> running_;
  bool is_full_ = false;  // the cache has refused to grow in this step
  llm::EngineStats totals_;
};

}  // namespace opkiln::runtime
