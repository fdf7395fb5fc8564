#include "runtime/engine/sampler.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <opkiln/sampling.h>

#include <cmath>

namespace opkiln::runtime {
namespace {

using at::Tensor;
using DrawRows = std::vector<DrawRow>;

// A prompt's logits exist for this many tokens at a time.
constexpr int64_t kScoredAtOnce = 256;

template <class T>
Tensor uploaded(std::span<const T> values, at::Device device) {
  Tensor tensor = at::empty({std::ssize(values)}, at::dtype<T>().device(device));
  upload(tensor, values.data());
  return tensor;
}

template <class T>
Tensor uploaded(const std::vector<T>& values, at::Device device) {
  return uploaded(std::span<const T>(values), device);
}

// Penalties, biases and suppressed tokens touch few logits. Each becomes
// (logit > 0 ? logit / penalty : logit * penalty) + shift.
void adjust(Tensor& logits, const DrawRows& rows, const std::set<int64_t>& suppressed) {
  const int64_t vocabulary = logits.size(1);
  std::vector<int64_t> places;
  std::vector<float> penalties;
  std::vector<float> shifts;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const Sequence& sequence = *rows[row].sequence;
    const llm::Request& request = *sequence.request;
    const bool counts_drafts = sequence.has_penalties() && !rows[row].drafts.empty();
    auto with_drafts = counts_drafts ? sequence.seen : decltype(sequence.seen)();
    if (counts_drafts) {
      for (const int64_t token : rows[row].drafts) ++with_drafts[token];
    }
    const auto& seen = counts_drafts ? with_drafts : sequence.seen;
    const auto add = [&](int64_t token, double penalty, double shift) {
      if (const auto bias = request.logit_bias.find(token); bias != request.logit_bias.end())
        shift += bias->second;
      places.push_back(row * vocabulary + token);
      penalties.push_back(penalty);
      shifts.push_back(suppressed.contains(token) || shift < -1e30 ? -INFINITY : shift);
    };
    for (const auto& [token, count] : seen) {
      add(token, request.repetition_penalty,
          count > 0 ? -request.presence_penalty - request.frequency_penalty * count : 0);
    }
    for (const auto& [token, bias] : request.logit_bias) {
      if (!seen.contains(token)) add(token, 1, 0);
    }
    for (const int64_t token : suppressed) {
      if (token < vocabulary && !seen.contains(token) && !request.logit_bias.contains(token))
        add(token, 1, 0);
    }
  }
  if (places.empty()) return;
  logits = logits.to(at::kFloat);
  const Tensor all = logits.view(-1);
  const Tensor index = uploaded(places, logits.device());
  const Tensor penalty = uploaded(penalties, logits.device());
  const Tensor values = all.index_select(0, index);
  all.index_copy_(0, index,
                  at::where(values.gt(0), values.div(penalty), values.mul(penalty))
                      .add_(uploaded(shifts, logits.device())));
}

void apply_masks(const Tensor& logits, const DrawRows& rows) {
  std::vector<int64_t> masked;
  std::vector<uint8_t> bytes;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (const Tensor& mask = rows[row].sequence->mask; mask.defined()) {
      masked.push_back(row);
      const auto* start = mask.const_data_ptr<uint8_t>();
      bytes.insert(bytes.end(), start, start + mask.numel());
    }
  }
  if (masked.empty()) return;
  const Tensor bits = uploaded(bytes, logits.device()).view({std::ssize(masked), -1, 1});
  const Tensor is_barred = bits.bitwise_right_shift(at::arange(8, bits.options()))
                               .bitwise_and_(1)
                               .flatten(1)
                               .narrow(1, 0, logits.size(1))
                               .eq(0);
  // Added, not stored, so that a NaN under the mask is still noticed.
  const Tensor index = uploaded(masked, logits.device());
  const Tensor values = logits.index_select(0, index);
  logits.index_copy_(0, index, at::where(is_barred, values.add(-INFINITY), values));
}

// They come as Drafter::launch gives them.
void receive_drafts(Step& step) {
  if (step.has_drafts) step.has_drafts->synchronize();
  const int64_t* next = step.drafts.const_data_ptr<int64_t>();
  for (int64_t draft = 0; draft < step.works[0].drafts; ++draft) {
    for (Work& work : step.works) {
      if (draft < work.drafts) work.draft_tokens.push_back(*next++);
    }
  }
}

}  // namespace

std::string why_not_drawn(const Sequence& sequence, at::ScalarType dtype) {
  const bool is_narrowed = sequence.mask.defined() || !sequence.request->logit_bias.empty();
  return join("the model's logits are not finite in ", c10::getDtypeNames(dtype).first,
              is_narrowed ? ", or the mask and logit_bias allow no token" : "");
}

Draw::Draw(const llm::Model& model, Step& step, bool keeps_states)
    : model_(model), step_(step), done_(model.device().type()) {
  if (step.drafts.defined()) receive_drafts(step);
  for (const Work& work : step.works) {
    for (int64_t drafts = 0; work.draws && drafts <= work.drafts; ++drafts)
      rows_.push_back({work.sequence.get(), std::span(work.draft_tokens).first(drafts)});
  }
  if (!rows_.empty()) draw(keeps_states);
  score_prompts();
  if (!model.device().is_cpu()) done_.record(current_stream(model.device()));
  for (int64_t row = 0; row < std::ssize(rows_); ++row) rows_[row].sequence->drawn_row = row;
}

Tensor Draw::logits_of(const std::function<Tensor(const Tensor&)>& pick) const {
  const Pass pass{
      .weights = model_.parts().weights, .dtype = model_.dtype(), .lora = step_.inputs.lora(pick)};
  return model_.parts().network->logits(pass, pick(step_.states));
}

void Draw::draw(bool keeps_states) {
  const StepInputs& inputs = step_.inputs;
  if (keeps_states) states_ = inputs.last_of_each(step_.states).clone();
  Tensor logits = logits_of([&](const Tensor& all) { return inputs.last_of_each(all); });

  std::vector<int64_t> asking;
  int64_t most = 0;
  for (int64_t row = 0; row < std::ssize(rows_); ++row) {
    if (const std::optional<int64_t> count = rows_[row].sequence->request->logprobs) {
      asking.push_back(row);
      most = std::max(most, *count);
    }
  }
  Tensor asking_rows;
  Tensor logprobs;
  if (!asking.empty()) {
    asking_rows = uploaded(asking, logits.device());
    logprobs = logits.index_select(0, asking_rows).log_softmax(1, at::kFloat);
  }

  adjust(logits, rows_, model_.vocabulary().suppressed_tokens);
  apply_masks(logits, rows_);
  Tensor filtered;
  std::tie(tokens_, filtered) =
      sample_seeded(logits, inputs.seeds(), inputs.offsets(), inputs.temperature(), inputs.top_k(),
                    inputs.top_p(), inputs.min_p());
  std::tie(drawn_, drawn_logprobs_) = download(tokens_, filtered);

  if (asking.empty()) return;
  logprobs_ = download(logprobs.gather(1, tokens_.index_select(0, asking_rows).unsqueeze(1)));
  if (most == 0) return;
  const auto [values, tokens] = logprobs.topk(most, 1);
  top_logprobs_ = download(values);
  top_tokens_ = download(tokens);
}

void Draw::score_prompts() {
  int64_t first = 0;
  for (const Work& work : step_.works) {
    Sequence& sequence = *work.sequence;
    const int64_t end = std::min(work.start + work.count, std::ssize(sequence.prompt_logprobs));
    for (int64_t start = std::max(work.start, sequence.scored); start < end;
         start += kScoredAtOnce) {
      const int64_t count = std::min(kScoredAtOnce, end - start);
      const Tensor logits = logits_of(
          [&](const Tensor& all) { return all.narrow(0, first + start - work.start, count); });
      const Tensor next =
          uploaded(std::span<const int64_t>(&sequence.tokens[start + 1], count), logits.device());
      scores_.push_back({&sequence, start,
                         download(logits.log_softmax(1, at::kFloat).gather(1, next.unsqueeze(1)))});
    }
    first += work.count;
  }
}

void Draw::add_logprobs(Drawn& output, int64_t place, int64_t count) const {
  output.logprob = logprobs_.const_data_ptr<float>()[place];
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = place * top_tokens_.size(1) + i;
    output.top_logprobs.emplace_back(top_tokens_.const_data_ptr<int64_t>()[at],
                                     top_logprobs_.const_data_ptr<float>()[at]);
  }
}

// `asking` counts the earlier rows that have log-probabilities.
Drawn Draw::result_of(int64_t row, int64_t asking) const {
  const Sequence& sequence = *rows_[row].sequence;
  Drawn result{.follows_draft = !rows_[row].drafts.empty()};
  if (std::isnan(drawn_logprobs_.const_data_ptr<float>()[row]) ||
      std::ranges::any_of(sequence.prompt_logprobs, [](float one) { return std::isnan(one); }))
    return result;
  result.token = drawn_.const_data_ptr<int64_t>()[row];
  if (const std::optional<int64_t> count = sequence.request->logprobs)
    add_logprobs(result, asking, *count);
  if (states_.defined()) result.state = {states_, row};
  return result;
}

std::vector<std::shared_ptr<Sequence>> Draw::collect() {
  if (!model_.device().is_cpu()) done_.synchronize();
  for (const auto& [sequence, start, logprobs] : scores_) {
    std::copy_n(logprobs.const_data_ptr<float>(), logprobs.numel(),
                &sequence->prompt_logprobs[start]);
    sequence->scored = start + logprobs.numel();
  }

  std::vector<std::shared_ptr<Sequence>> sequences;
  int64_t row = 0;
  int64_t asking = 0;
  for (const Work& work : step_.works) {
    if (!work.draws) continue;
    Sequence& sequence = *work.sequence;
    sequence.drawn_row = -1;
    if (!sequence.has_ended) {
      std::vector<Drawn>& drawn = sequence.drawn;
      int64_t accepted = 0;
      while (drawn.emplace_back(result_of(row + accepted, asking + accepted)).token &&
             accepted < work.drafts && drawn.back().token == work.draft_tokens[accepted])
        ++accepted;
      drawn.back().follows_last_draft = accepted == work.drafts;
      drawn.back().is_in_doubt = work.drafts > 0 && !drawn.back().token;
      std::ranges::reverse(drawn);
      if (work.drafts > 0) sequence.drafting.note(work.drafts, accepted, sequence.length());
      sequences.push_back(work.sequence);
    }
    row += 1 + work.drafts;
    asking += sequence.request->logprobs ? 1 + work.drafts : 0;
  }
  return sequences;
}

}  // namespace opkiln::runtime
