// On a GPU the network runs a step ahead of the host. One call of step() is:
//
//   host   launch draw n   launch network n+1   wait for n   outputs; the caller's turn
//   GPU    ... network n   draw n               network n+1 ...
//
// Network n+1 takes its tokens from draw n on the device. Draw n+1 is launched only by the next
// call, so it sees every earlier token and the caller's newest masks, and the GPU is never idle.
// The price is one spare row for a sequence that ends unforeseen.
//
// A step with drafts cannot be launched ahead, since it starts from what the last one accepted. Its
// tokens go to the caller one in a call, as if each had been a step.

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <opkiln/llm/engine.h>

#include <mutex>

#include "runtime/engine/drafter.h"
#include "runtime/engine/sampler.h"
#include "runtime/engine/speculation.h"
#include "runtime/models/drafters.h"

namespace opkiln::llm {

using runtime::grouped;
using runtime::Sequence;

class Engine::State {
 public:
  State(Model model, EngineOptions options)
      : model_(std::move(model)),
        options_(std::move(options)),
        draft_model_(runtime::drafter_for(model_, options_)),
        speculation_(model_, draft_model_, options_),
        runner_(model_, draft_model_, options_),
        scheduler_(options_, runner_.cache(), speculation_.is_on(),
                   [this](const runtime::CacheDemand& demand) { runner_.grow_cache(demand); }) {
    TORCH_CHECK_VALUE(options_.chunk >= 1, "chunk must be at least 1, but is ", options_.chunk);
    TORCH_CHECK_VALUE(options_.max_batch >= 1, "max_batch must be at least 1, but is ",
                      options_.max_batch);
    const int64_t page = bytes_for(1);
    TORCH_CHECK_VALUE(options_.memory.value_or(page) >= page, "memory must be at least the ",
                      grouped(page), " bytes of one page",
                      runner_.cache().has_states() ? " and one state" : "", ", but is ",
                      options_.memory.value_or(0));
    if (draft_model_)
      drafter_.emplace(*draft_model_, options_, model_.config().vocabulary, runner_);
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
    const auto found = live_.find({request, sample});
    if (found == live_.end()) return;
    Sequence& sequence = *found->second;
    const at::Tensor& old = sequence.mask;
    if (old.defined() ? bits.defined() && bits.equal(old) : !bits.defined()) return;
    sequence.mask = std::move(bits);
    sequence.drawn.clear();
    sequence.drafting.mask_changed_at = sequence.length();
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
    if (drafter_) drafter_->release_memory();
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
    std::erase_if(ready_, [](const auto& sequence) { return sequence->drawn.empty(); });
    if (ready_.empty()) run_step();
    for (const std::shared_ptr<Sequence>& sequence : ready_) deliver(*sequence);
    std::erase_if(ready_, [](const auto& sequence) { return sequence->drawn.empty(); });
    // The GPU works on during the caller's turn.
    if (speculation_.is_on() && !model_.device().is_cpu() && !ahead_ && ready_.empty() &&
        !live_.empty())
      ahead_ = launch(at::Tensor());
  }

  void run_step() {
    if (!ahead_) ahead_ = launch(at::Tensor());
    if (!ahead_) return;
    runtime::Step step = *std::exchange(ahead_, std::nullopt);
    const bool has_head = draft_model_ && runtime::as_mtp_head(*draft_model_) != nullptr;
    runtime::Draw draw(model_, step, /*keeps_states=*/has_head);
    const bool may_draft =
        !scheduler_.is_admitting() && speculation_.foresees_drafts(scheduler_.running());
    if (!model_.device().is_cpu() && step.works[0].drafts == 0 && !may_draft)
      ahead_ = launch(draw.tokens(), /*is_ahead=*/true);
    ready_ = draw.collect();

    // Such a NaN is in the cache by now. Without drafts it will show whether it was the model's
    // own.
    bool is_spoilt = false;
    for (const std::shared_ptr<Sequence>& sequence : ready_) {
      if (sequence->drawn.front().is_in_doubt) is_spoilt = sequence->drafting.is_barred = true;
    }
    if (is_spoilt) {
      scheduler_.restart();
      ready_.clear();
    }
  }

  void deliver(Sequence& sequence) {
    runtime::Drawn next = std::move(sequence.drawn.back());
    sequence.drawn.pop_back();
    if (next.follows_draft) scheduler_.accept_draft(sequence, next.follows_last_draft);
    Output& output = outputs_.emplace_back(
        next.token ? sequence.accept(*next.token, model_.vocabulary())
                   : sequence.fail(runtime::why_not_drawn(sequence, model_.dtype())));
    if (output.token) {
      output.logprob = next.logprob;
      output.top_logprobs = std::move(next.top_logprobs);
    }
    sequence.drafting.state = std::move(next.state);
    if (output.finish != Finish::kNone) end(sequence);
  }

  // `is_ahead` of tokens that are being drawn, it has no drafts.
  std::optional<runtime::Step> launch(const at::Tensor& drawn, bool is_ahead = false) {
    if (scheduler_.has_waiting()) notice_new_weights();
    if (!is_ahead && !scheduler_.is_admitting()) speculation_.plan(scheduler_.running());
    runtime::Schedule schedule = scheduler_.next();
    is_lopsided_ |= schedule.is_lopsided;
    for (const std::shared_ptr<Sequence>& sequence : schedule.too_long) {
      outputs_.push_back(sequence->fail(runtime::join(
          "the request has reached ", grouped(sequence->length()),
          " tokens, and the cache has memory for ", grouped(runner_.cache().max_tokens()))));
      end(*sequence);
    }
    if (schedule.works.empty()) return std::nullopt;
    if (schedule.works[0].drafts > 0) return launch_with_drafts(std::move(schedule.works));
    return runner_.launch(std::move(schedule.works), drawn);
  }

  runtime::Step launch_with_drafts(std::vector<runtime::Work> works) {
    if (!drafter_) {
      for (runtime::Work& work : works)
        work.draft_tokens =
            work.sequence->drafting.ngrams.continuation(work.sequence->tokens, work.drafts);
      return runner_.launch(std::move(works), at::Tensor());
    }
    const at::Tensor drafts = drafter_->launch(works);
    at::Tensor on_host = runtime::download(drafts);
    std::shared_ptr<c10::Event> arrival;
    if (!model_.device().is_cpu()) {
      arrival = std::make_shared<c10::Event>(model_.device().type());
      arrival->record(runtime::current_stream(model_.device()));
    }
    runtime::Step step = runner_.launch(std::move(works), drafts);
    step.drafts = std::move(on_host);
    step.has_drafts = std::move(arrival);
    return step;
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
    sequence.drawn.clear();
    live_.erase(key);
    if (ahead_ && std::ranges::all_of(ahead_->works, [](const runtime::Work& work) {
          return work.sequence->has_ended;
        }))
      ahead_.reset();
  }

  const Model model_;
  const EngineOptions options_;
  const std::optional<Model> draft_model_;
  const runtime::Speculation speculation_;
  runtime::Runner runner_;
  runtime::Scheduler scheduler_;
  std::optional<runtime::Drafter> drafter_;
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<Sequence>> live_;  // by request and sample
  std::optional<runtime::Step> ahead_;
  std::vector<std::shared_ptr<Sequence>> ready_;  // which may have drawn tokens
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
