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
};

class Runner {
 public:
  Runner(const llm::Model& model, const llm::EngineOptions& options);
  Runner(const Runner&) = delete;
  ~Runner();

  // These two bracket each call of the engine, which may come on another stream than the last.
  void follow_last_stream();
  void mark_stream();

  // `drawn` has the tokens of the sequences whose last one is still on the device.
  Step launch(std::vector<Work> works, const at::Tensor& drawn);

  const Cache& cache() const { return cache_; }
  void grow_cache(const CacheDemand& demand);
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

  at::Tensor run(const StepInputs& inputs) const;
  at::Tensor run_by_graph(const StepInputs& inputs);
  at::Tensor new_buffer(int64_t words) const;
  void drop_graphs();

  const llm::Model& model_;
  const llm::EngineOptions& options_;
  Cache cache_;
  c10::Event last_event_;
  std::optional<c10::Stream> last_stream_;
  std::optional<GraphRecorder> recorder_;
  std::map<StepShape, Graph> graphs_;
  at::Tensor graph_buffer_;  // where every graph reads its inputs
};

}  // namespace opkiln::runtime
