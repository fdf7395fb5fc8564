// All that a step's kernels read of the schedule, as one buffer of int64 that takes one upload.
#pragma once

#include "runtime/engine/scheduler.h"

namespace opkiln::runtime {

using Adapters = std::vector<std::shared_ptr<const llm::Adapter::Parts>>;

// Steps of one shape have the network's inputs at the same places, so they can share a graph.
struct StepShape {
  bool is_of_drafter = false;
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t table_width = 0;
  int64_t max_queries = 0;
  std::vector<uint64_t> adapters;  // their serial numbers
  bool has_adapter_ids = false;
  bool has_long_rope = false;

  bool is_ragged() const { return tokens != sequences * max_queries; }
  auto key() const {
    return std::tie(is_of_drafter, tokens, sequences, table_width, max_queries, adapters,
                    has_adapter_ids, has_long_rope);
  }
  bool operator<(const StepShape& other) const { return key() < other.key(); }
};

class StepInputs {
 public:
  // With `pads_decode`, a decode step is rounded up to a class of shapes. A drafter has no adapters
  // and no windowed pages.
  StepInputs(const std::vector<Work>& works, bool pads_decode, bool is_of_drafter = false);

  int64_t words() const { return std::ssize(words_); }
  // Into the start of `buffer`. `drawn` has the tokens, or else the drafts, that have not reached
  // the host.
  void send(const at::Tensor& buffer, const at::Tensor& drawn);

  // The rest view that buffer.
  at::Tensor tokens() const { return view(tokens_); }
  Batch batch() const;
  // For the tokens that `pick` takes out of a tensor with an entry for each.
  LoraBatch lora(const std::function<at::Tensor(const at::Tensor&)>& pick) const;

  // For each token that is drawn.
  int64_t draws() const { return seeds_.size; }
  at::Tensor last_of_each(const at::Tensor& per_token) const;
  at::Tensor seeds() const { return view(seeds_); }
  at::Tensor offsets() const { return view(offsets_); }
  at::Tensor top_k() const { return view(top_k_); }
  at::Tensor temperature() const { return floats(temperature_); }
  at::Tensor top_p() const { return floats(top_p_); }
  at::Tensor min_p() const { return floats(min_p_); }

  StepShape shape;
  bool is_decode = true;
  Adapters adapters;

 private:
  struct Span {
    int64_t start = 0;
    int64_t size = 0;
  };

  void measure(const std::vector<Work>& works, bool pads_decode);
  void write_network(const std::vector<Work>& works);
  int64_t table_rows() const { return attends_by_token_ ? shape.tokens : shape.sequences; }
  void write_drawn(const std::vector<Work>& works);
  void write_states(const std::vector<Work>& works);
  void write_pages(const std::vector<Work>& works, bool of_windows, Span& slots, Span& table);
  void write_sampler(const std::vector<Work>& works);
  Span reserve(int64_t size, int64_t fill = 0);
  at::Tensor view(Span span) const { return buffer_.narrow(0, span.start, span.size); }
  at::Tensor floats(Span span) const { return view(span).view(at::kFloat).narrow(0, 0, span.size); }

  std::vector<int64_t> words_;
  at::Tensor buffer_;
  Span tokens_, positions_, slots_, adapter_ids_, lengths_, cu_seqlens_, table_;
  bool attends_by_token_ = false;
  Span token_lengths_, drawn_rows_, draft_places_;
  Span window_slots_, window_table_, long_positions_;
  Span state_slots_, initial_slots_, checkpoints_;
  Span last_tokens_, seeds_, offsets_, top_k_, temperature_, top_p_, min_p_;
};

}  // namespace opkiln::runtime
