// On a GPU the network runs a step ahead of the host. One call of step() is:
//
//   host   launch draw n   launch network n+1   wait for n   outputs; the caller's turn
//   GPU    ... network n   draw n               network n+1 ...
//
// Network n+1 takes its tokens from draw n on the device. Draw n+1 is launched only by the next
// call, so it sees every earlier token and the caller's newest masks, and the GPU is never idle.
// The price is one spare row for a sequence that ends unforeseen.

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <opkiln/llm/engine.h>

#include <mutex>

#include "runtime/engine/sampler.h"

namespace opkiln::llm {

using runtime::grouped;
using runtime::Sequence;

class Engine::State {
 public:
  State(Model model, EngineOptions options)
      : model_(std::move(model)),
        options_(std::move(options)),
        runner_(model_, options_),
        scheduler_(options_, runner_.cache(),
                   [this](const runtime::CacheDemand& demand) { runner_.grow_cache(demand); }) {
    TORCH_CHECK_VALUE(options_.chunk >= 1, "chunk must be at least 1, but is ", options_.chunk);
    TORCH_CHECK_VALUE(options_.max_batch >= 1, "max_batch must be at least 1, but is ",
                      options_.max_batch);
    const int64_t page = bytes_for(1);
    TORCH_CHECK_VALUE(options_.memory.value_or(page) >= page, "memory must be at least the ",
                      grouped(page), " bytes of one page",
                      runner_.cache().has_states() ? " and one state" : "", ", but is ",
                      options_.memory.value_or(0));
  }

  int64_t add(Request given) {
    const auto request =
        std::make_shared<const Request>(runtime::checked(std::move(given), model_));
    const int64_t bytes = bytes_for(std::ssize(request->prompt));
    TORCH_CHECK_VALUE(bytes <= options_.memory.value_or(bytes), "the prompt needs ", grouped(bytes),
                      " bytes of cache, but memory is ", grouped(options_.memory.value_or(0)));
    if (live_.empty()) runner_.forget_refusal();
    for (int64_t sample = 0; sample < request->n; ++sample) {
      auto& sequence = live_[{next_id_, sample}];
      sequence = std::make_shared<Sequence>(model_, request, next_id_, sample);
      scheduler_.add(sequence);
    }
    return next_id_++;
  }

  bool cancel(int64_t request) {
    const size_t before = live_.size() + outputs_.size();
    for (auto next = live_.lower_bound({request, 0});
         next != live_.end() && next->first.first == request;)
      end(*next++->second);
    std::erase_if(outputs_, [&](const Output& output) { return output.request == request; });
    return live_.size() + outputs_.size() < before;
  }

  void set_mask(int64_t request, int64_t sample, const at::Tensor& mask) {
    at::Tensor bits = runtime::mask_bits(mask, model_.config().vocabulary);
    if (const auto found = live_.find({request, sample}); found != live_.end())
      found->second->mask = std::move(bits);
  }

  bool busy() const { return !live_.empty() || !outputs_.empty(); }

  std::vector<Output> step() {
    if (live_.empty()) return std::exchange(outputs_, {});
    const c10::InferenceMode inference;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::DeviceGuard device(model_.device());
    const auto tolerant = runtime::tolerate_captures(model_.device());
    runner_.follow_last_stream();
    try {
      advance();
    } catch (...) {
      // Pages may be listed for tokens whose launch never came.
      ahead_.reset();
      scheduler_.restart();
      runner_.mark_stream();
      throw;
    }
    runner_.mark_stream();
    return std::exchange(outputs_, {});
  }

  void forget_prefixes() { scheduler_.forget_prefixes(); }

  void release_memory() {
    const auto tolerant = runtime::tolerate_captures(model_.device());
    ahead_.reset();
    scheduler_.restart_without_pages();
    runner_.release_cache();
  }

  EngineStats stats() const {
    EngineStats stats = scheduler_.stats();
    stats.cache_bytes = runner_.cache().bytes_of(runner_.cache().size());
    stats.graphs = runner_.graphs();
    return stats;
  }

  std::mutex mutex;

 private:
  // Of one sequence.
  int64_t bytes_for(int64_t tokens) const {
    return runner_.cache().bytes_of(runner_.cache().size_for(tokens));
  }

  void advance() {
    // No part of the cache can shrink, so all start again.
    if (std::exchange(is_lopsided_, false)) release_memory();
    if (!ahead_) ahead_ = launch(at::Tensor());
    if (!ahead_) return;
    const runtime::Step step = *std::exchange(ahead_, std::nullopt);
    runtime::Draw draw(model_, step);
    if (!model_.device().is_cpu()) ahead_ = launch(draw.tokens());
    for (auto& [sequence, output] : draw.collect()) {
      if (outputs_.emplace_back(std::move(output)).finish != Finish::kNone) end(*sequence);
    }
  }

  std::optional<runtime::Step> launch(const at::Tensor& drawn) {
    if (scheduler_.has_waiting()) notice_new_weights();
    runtime::Schedule schedule = scheduler_.next();
    is_lopsided_ |= schedule.is_lopsided;
    for (const std::shared_ptr<Sequence>& sequence : schedule.too_long) {
      outputs_.push_back(sequence->fail(runtime::join(
          "the request has reached ", grouped(sequence->length()),
          " tokens, and the cache has memory for ", grouped(runner_.cache().max_tokens()))));
      end(*sequence);
    }
    if (schedule.works.empty()) return std::nullopt;
    return runner_.launch(std::move(schedule.works), drawn);
  }

  // A prefix is of no use once a weight has been written to, as by load_state_dict.
  void notice_new_weights() {
    int64_t writes = 0;
    for (const at::Tensor& weight : model_.parts().weights)
      writes += weight.is_inference() ? 0 : weight._version();
    if (std::exchange(weight_writes_, writes) != writes) forget_prefixes();
  }

  void end(Sequence& sequence) {
    const std::pair key(sequence.id, sequence.sample);
    scheduler_.end(sequence);
    live_.erase(key);
    if (ahead_ && std::ranges::all_of(ahead_->works, [](const runtime::Work& work) {
          return work.sequence->has_ended;
        }))
      ahead_.reset();
  }

  const Model model_;
  const EngineOptions options_;
  runtime::Runner runner_;
  runtime::Scheduler scheduler_;
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<Sequence>> live_;  // by request and sample
  std::optional<runtime::Step> ahead_;
  std::vector<Output> outputs_;
  int64_t next_id_ = 0;
  int64_t weight_writes_ = 0;
  bool is_lopsided_ = false;
};

Engine::Engine(Model model, EngineOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(options))) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

int64_t Engine::add(Request request) {
  const std::lock_guard lock(state_->mutex);
  return state_->add(std::move(request));
}

bool Engine::cancel(int64_t request) {
  const std::lock_guard lock(state_->mutex);
  return state_->cancel(request);
}

void Engine::set_mask(int64_t request, int64_t sample, const at::Tensor& mask) {
  const std::lock_guard lock(state_->mutex);
  state_->set_mask(request, sample, mask);
}

bool Engine::busy() const {
  const std::lock_guard lock(state_->mutex);
  return state_->busy();
}

std::vector<Output> Engine::step() {
  const std::lock_guard lock(state_->mutex);
  return state_->step();
}

void Engine::forget_prefixes() {
  const std::lock_guard lock(state_->mutex);
  state_->forget_prefixes();
}

void Engine::release_memory() {
  const std::lock_guard lock(state_->mutex);
  state_->release_memory();
}

EngineStats Engine::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats();
}

}  // namespace opkiln::llm
