// Decides how many tokens each step drafts, from each sequence's acceptance and an estimate of what
// rows and drafts cost. It reads no clock, so that a job's steps, and with them the rounding of its
// logits, are the same in every run.
#pragma once

#include "runtime/engine/sequence.h"

namespace opkiln::runtime {

// With more, a step's rows are no longer nearly free, and each shape would need a graph.
inline constexpr int64_t kMaxDraftingSequences = 16;

// The network that drafts for `model` under these options, if any.
std::optional<llm::Model> drafter_for(const llm::Model& model, const llm::EngineOptions& options);

class Speculation {
 public:
  using Running = std::span<const std::shared_ptr<Sequence>>;

  Speculation(const llm::Model& model, const std::optional<llm::Model>& drafter,
              const llm::EngineOptions& options);

  bool is_on() const { return is_on_; }
  // Whether `plan` is likely to ask for drafts, once the tokens that are being drawn are known.
  bool foresees_drafts(Running running) const { return choose(running).count > 0; }
  // Sets each sequence's `drafting.wanted`, for the scheduler.
  void plan(Running running) const;

 private:
  struct Candidate {
    Sequence* sequence;
    int64_t limit;
  };
  struct Choice {
    std::vector<Candidate> candidates;
    int64_t count = 0;
  };

  int64_t limit_for(Sequence& sequence) const;
  Choice choose(Running running) const;
  int64_t best_count(const Choice& choice, int64_t batch, std::optional<double> assumed) const;
  double time_of(int64_t rows) const;

  bool is_on_;
  bool has_drafter_;
  std::optional<int64_t> fixed_count_;
  bool is_on_cpu_;
  double expert_share_;  // of the experts, those that one token takes; 1 for a dense model
  // These two are in plain steps of one sequence.
  double draft_time_ = 0;
  double idle_time_ = 0;
};

}  // namespace opkiln::runtime
