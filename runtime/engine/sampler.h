// From a step's states to its tokens: the head, penalties and masks, the draw, and
// log-probabilities.
#pragma once

#include "runtime/engine/runner.h"

namespace opkiln::runtime {

// A token to draw: the sequence's next, if so many drafts are right.
struct DrawRow {
  Sequence* sequence;
  std::span<const int64_t> drafts;
};

class Draw {
 public:
  // Launches all of it. The host must know every earlier token of the step's sequences, and waits
  // for any drafts, while the network runs.
  Draw(const llm::Model& model, Step& step, bool keeps_states);

  // On the device, with an entry for each row.
  const at::Tensor& tokens() const { return tokens_; }

  // Waits for the results. Each sequence that has not ended gets its own in `drawn`, up to the
  // first token that its draft missed. Returns those sequences.
  std::vector<std::shared_ptr<Sequence>> collect();

 private:
  struct Scores {
    Sequence* sequence;
    int64_t start;
    at::Tensor logprobs;
  };

  at::Tensor logits_of(const std::function<at::Tensor(const at::Tensor&)>& pick) const;
  void score_prompts();
  void draw(bool keeps_states);
  Drawn result_of(int64_t row, int64_t asking) const;
  void add_logprobs(Drawn& output, int64_t place, int64_t count) const;

  const llm::Model& model_;
  const Step& step_;
  std::vector<DrawRow> rows_;
  at::Tensor states_;  // of the rows, for an MTP head
  at::Tensor tokens_;
  c10::Event done_;

  // On the host.
  std::vector<Scores> scores_;
  at::Tensor drawn_;
  at::Tensor drawn_logprobs_;  // NaN where nothing could be drawn
  // These have a row for each draw that asks for them.
  at::Tensor logprobs_;
  at::Tensor top_logprobs_;
  at::Tensor top_tokens_;
};

std::string why_not_drawn(const Sequence& sequence, at::ScalarType dtype);

}  // namespace opkiln::runtime
