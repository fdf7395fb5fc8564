// Launches the network for a schedule. On a GPU, a decode step whose shape has come before is one
// replay of a CUDA graph.
#pragma once

#include <c10/core/Event.h>

#include "runtime/engine/cache.h"
#include "runtime/engine/device.h"
#include "runtime/engine/inputs.h"

namespace opkiln::runtime {

// A step whose network has been launched. What it holds on the device is valid until the next
// launch.
struct Step {
  std::vector<Work> works;
  StepInputs inputs;
  at::Tensor states;
  // On the host once the event has passed, if they came from the device.
  at::Tensor drafts;
  std::shared_ptr<c10::Event> has_drafts;
};

class Runner {
 public:
  Runner(const llm::Model& model, const std::optional<llm::Model>& drafter,
         const llm::EngineOptions& options);
  Runner(const Runner&) = delete;
  ~Runner();

  // These two bracket each call of the engine, which may come on another stream than the last.
  void follow_last_stream();
  void mark_stream();

  // `drawn` has the tokens of the sequences whose last one is still on the device, or the drafts.
  Step launch(std::vector<Work> works, const at::Tensor& drawn);
  // `states` are for an MTP head, and begin with a row for each work.
  Step launch_drafter(std::vector<Work> works, const at::Tensor& drawn, const at::Tensor& states);

  const Cache& cache() const { return cache_; }
  void grow_cache(const CacheDemand& demand);
  // Of a recurrent draft model.
  void grow_draft_states(int64_t slots);
  void forget_refusal() { cache_.forget_refusal(); }
  void release_cache();
  int64_t graphs() const;

 private:
  struct Graph {
    int sightings = 0;
    GraphRecorder::Replay replay;
    at::Tensor states;
    std::vector<std::weak_ptr<const llm::Adapter::Parts>> adapters;
  };

  Step launch(std::vector<Work> works, const at::Tensor& drawn, bool is_of_drafter);
  at::Tensor run(const StepInputs& inputs) const;
  at::Tensor run_by_graph(const StepInputs& inputs);
  at::Tensor new_buffer(int64_t words) const;
  void drop_graphs();

  const llm::Model& model_;
  const std::optional<llm::Model>& drafter_;
  const llm::EngineOptions& options_;
  Cache cache_;
  Pool draft_states_;
  c10::Event last_event_;
  std::optional<c10::Stream> last_stream_;
  std::optional<GraphRecorder> recorder_;
  std::map<StepShape, Graph> graphs_;
  at::Tensor graph_buffer_;     // where every graph reads its inputs
  at::Tensor previous_states_;  // and an MTP head's the states
};

}  // namespace opkiln::runtime
