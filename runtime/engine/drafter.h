// Drafts with an MTP head or a smaller model. Each draft is a pass of its own, whose token goes to
// the next on the device. It is drawn with the request's settings and seed, so a drafter that has
// the model's probabilities has its tokens too.
//
// The drafter's keys lie in the same pages as the model's. A head's are stored in every step. A
// smaller model reads what it has missed only when it is asked for drafts, so it costs nothing
// while it rests.
#pragma once

#include "runtime/engine/runner.h"

namespace opkiln::runtime {

class Drafter {
 public:
  Drafter(const llm::Model& drafter, const llm::EngineOptions& options, int64_t vocabulary,
          Runner& runner);

  // For works in falling order of their drafts. The result has every first draft, then every
  // second, and so on.
  at::Tensor launch(std::span<const Work> works);
  void release_memory();

 private:
  // If the smaller model is recurrent, each has two slots of the runner's draft states: for its
  // known tokens, and for the drafts after them.
  struct Owner {
    std::weak_ptr<Sequence> sequence;
    int64_t computed = 0;
  };

  Work catch_up(const std::shared_ptr<Sequence>& sequence);
  int state_slot_of(const std::shared_ptr<Sequence>& sequence);

  const llm::Model& model_;
  const llm::EngineOptions& options_;
  int64_t vocabulary_;  // that both models have
  Runner& runner_;
  bool is_head_;
  std::vector<Owner> owners_;
  std::vector<const Sequence*> in_step_;
};

}  // namespace opkiln::runtime
