#include "runtime/engine/runner.h"

#include <ATen/ops/empty.h>
#include <opkiln/gguf.h>

#include <bit>

#include "runtime/engine/speculation.h"
#include "runtime/models/drafters.h"

namespace opkiln::runtime {
namespace {

// A graph takes a few MB. This is several times what the classes of one job need.
constexpr size_t kMaxGraphs = 256;
constexpr int64_t kLeastBufferWords = 1 << 17;
// After a capture has failed, its shape runs this often without a graph.
constexpr int kStepsBeforeRetry = 64;

}  // namespace

Runner::Runner(const llm::Model& model, const std::optional<llm::Model>& drafter,
               const llm::EngineOptions& options)
    : model_(model),
      drafter_(drafter),
      options_(options),
      cache_(*model.parts().network, drafter ? drafter->parts().network.get() : nullptr,
             at::dtype(model.dtype()).device(model.device()), options),
      draft_states_(drafter ? drafter->parts().network->state_shapes : std::vector<Shape>(), 1,
                    at::dtype(at::kFloat).device(model.device())),
      last_event_(model.device().type()) {}

Runner::~Runner() {
  try {
    const auto tolerant = tolerate_captures(model_.device());
    drop_graphs();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down or failed.
  }
}

void Runner::follow_last_stream() {
  if (last_stream_ && *last_stream_ != current_stream(model_.device())) last_event_.synchronize();
}

void Runner::mark_stream() {
  if (model_.device().is_cpu()) return;
  last_stream_ = current_stream(model_.device());
  last_event_.record(*last_stream_);
}

at::Tensor Runner::new_buffer(int64_t words) const {
  return at::empty({words}, at::dtype(at::kLong).device(model_.device()));
}

Step Runner::launch(std::vector<Work> works, const at::Tensor& drawn) {
  return launch(std::move(works), drawn, /*is_of_drafter=*/false);
}

Step Runner::launch_drafter(std::vector<Work> works, const at::Tensor& drawn,
                            const at::Tensor& states) {
  if (states.defined()) {
    if (!previous_states_.defined())
      previous_states_ = states.new_empty({kMaxDraftingSequences, states.size(1)});
    previous_states_.narrow(0, 0, states.size(0)).copy_(states);
  }
  return launch(std::move(works), drawn, /*is_of_drafter=*/true);
}

Step Runner::launch(std::vector<Work> works, const at::Tensor& drawn, bool is_of_drafter) {
  const bool has_graphs = options_.graphs && model_.device().is_cuda();
  StepInputs inputs(works, /*pads_decode=*/has_graphs, is_of_drafter);
  if (!has_graphs || !inputs.is_decode) {
    inputs.send(new_buffer(inputs.words()), drawn);
    at::Tensor states = run(inputs);
    return {std::move(works), std::move(inputs), std::move(states)};
  }
  if (!graph_buffer_.defined() || graph_buffer_.numel() < inputs.words()) {
    mark_stream();
    drop_graphs();
    graph_buffer_ =
        new_buffer(std::bit_ceil<uint64_t>(std::max(inputs.words(), kLeastBufferWords)));
  }
  inputs.send(graph_buffer_, drawn);
  at::Tensor states = run_by_graph(inputs);
  return {std::move(works), std::move(inputs), std::move(states)};
}

at::Tensor Runner::run(const StepInputs& inputs) const {
  const ConstantWeightsGuard constant;  // The upload of the inputs has come after any write.
  const MtpHead* head = drafter_ ? as_mtp_head(*drafter_) : nullptr;
  const auto draft_pass = [&] {
    return Pass{drafter_->parts().weights, model_.dtype(), cache_.draft_keys_and_values(),
                head != nullptr ? cache_.head_states() : draft_states_.tensors(), inputs.batch()};
  };
  if (inputs.shape.is_of_drafter) {
    Pass pass = draft_pass();
    if (head != nullptr) pass.previous_states = previous_states_.narrow(0, 0, inputs.shape.tokens);
    return drafter_->parts().network->states(pass, inputs.tokens());
  }
  const Pass pass{model_.parts().weights, model_.dtype(), cache_.keys_and_values(),
                  cache_.states(),        inputs.batch(), inputs.lora(std::identity())};
  at::Tensor states = model_.parts().network->states(pass, inputs.tokens());
  if (head != nullptr) head->follow(draft_pass(), inputs.tokens(), states);
  return states;
}

// The first step of a shape is not captured, which would delay a request's first token. The second
// is captured while the GPU runs it, and has set up whatever a capture cannot, such as cuBLAS.
at::Tensor Runner::run_by_graph(const StepInputs& inputs) {
  if (!graphs_.contains(inputs.shape)) {
    std::erase_if(graphs_, [](const auto& entry) {
      return std::ranges::any_of(entry.second.adapters, [](auto& one) { return one.expired(); });
    });
    if (graphs_.size() >= kMaxGraphs) graphs_.clear();
    graphs_[inputs.shape].adapters.assign(inputs.adapters.begin(), inputs.adapters.end());
  }
  Graph& graph = graphs_.at(inputs.shape);
  if (graph.replay) {
    graph.replay();
    return graph.states;
  }
  if (++graph.sightings < 2) return run(inputs);

  at::Tensor states;
  const auto run_and_capture = [&] {
    states = run(inputs);
    if (!recorder_) recorder_.emplace(model_.device());
    graph.replay = recorder_->capture([&] { graph.states = run(inputs); });
    graph.sightings = -kStepsBeforeRetry;
  };
  if (options_.around_capture) {
    options_.around_capture(run_and_capture);
  } else {
    run_and_capture();
  }
  return states;
}

// It first waits for the launches up to the last mark, which may still use them and their memory.
void Runner::drop_graphs() {
  if (last_stream_) last_event_.synchronize();
  graphs_.clear();
}

void Runner::grow_cache(const CacheDemand& demand) {
  const CacheSize size = cache_.next_size(demand);
  if (size == cache_.size()) return;
  mark_stream();
  drop_graphs();
  cache_.grow(size);
}

void Runner::grow_draft_states(int64_t slots) {
  if (slots <= draft_states_.size()) return;
  mark_stream();
  drop_graphs();
  draft_states_.grow(std::bit_ceil<uint64_t>(slots));
  TORCH_CHECK_WITH(OutOfMemoryError, slots <= draft_states_.size(),
                   "no memory is left for the draft model's states");
}

void Runner::release_cache() {
  drop_graphs();
  draft_states_.release();
  cache_.release();
}

int64_t Runner::graphs() const {
  return std::ranges::count_if(graphs_,
                               [](const auto& entry) { return bool(entry.second.replay); });
}

}  // namespace opkiln::runtime
