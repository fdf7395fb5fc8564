// From a step's states to its tokens: the head, penalties and masks, the draw, and
// log-probabilities.
#pragma once

#include "runtime/engine/runner.h"

namespace opkiln::runtime {

class Draw {
 public:
  // Launches all of it. The host must know every earlier token of the step's sequences.
  Draw(const llm::Model& model, const Step& step);

  // On the device, with an entry for each work that draws.
  const at::Tensor& tokens() const { return tokens_; }

  // Waits for the results, and gives each sequence that has not ended its own.
  std::vector<std::pair<Sequence*, llm::Output>> collect();

 private:
  struct Scores {
    Sequence* sequence;
    int64_t start;
    at::Tensor logprobs;
  };

  at::Tensor logits_of(const std::function<at::Tensor(const at::Tensor&)>& pick) const;
  void score_prompts();
  void draw();
  void add_logprobs(llm::Output& output, int64_t place, int64_t count) const;

  const llm::Model& model_;
  const Step& step_;
  std::vector<Sequence*> rows_;
  at::Tensor tokens_;
  c10::Event done_;

  // On the host.
  std::vector<Scores> scores_;
  at::Tensor drawn_;
  at::Tensor drawn_logprobs_;  // NaN where nothing could be drawn
  // These have a row for each sequence that asks for them.
  at::Tensor logprobs_;
  at::Tensor top_logprobs_;
  at::Tensor top_tokens_;
};

}  // namespace opkiln::runtime
