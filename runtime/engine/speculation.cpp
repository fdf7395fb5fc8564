#include "runtime/engine/speculation.h"

#include <cmath>

#include "runtime/models/drafters.h"

namespace opkiln::runtime {
namespace {

// On a GPU, times as the bytes of weights that take as long: the launches of a layer, and the
// host's turn, which a step with drafts does not overlap with the next.
constexpr double kLayerBytes = 50e6;
constexpr double kTurnBytes = 400e6;
// What each further row adds to a step of one. Rows that take other experts add their bytes.
constexpr double kGpuRowTime = 0.035;
constexpr double kCpuRowTime = 0.3;
constexpr double kNewExpertsTime = 0.2;
// A sequence that has stopped drafting tries one draft now and then, if this rate would pay.
constexpr double kHopedAcceptance = 0.8;

// Of a step of one token, for the weights from `first` on.
double bytes_of(const llm::Model& model, size_t first, int64_t layers) {
  const auto& [network, weights] = std::tie(model.parts().network, model.parts().weights);
  const llm::Config& config = model.config();
  const bool is_tied = std::ranges::none_of(
      network->recipes, [](const Recipe& recipe) { return recipe.name == "head.weight"; });
  double bytes = model.device().is_cpu() ? 0 : kLayerBytes * double(layers);
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::string& name = network->recipes[i].name;
    const bool is_head = name == (is_tied ? "embedding.weight" : "head.weight");
    if (!is_head && (i < first || name.ends_with("embedding.weight"))) continue;
    const bool is_experts = weights[i].dim() == 3 && config.experts > 0;
    bytes += double(weights[i].nbytes()) *
             (is_experts ? double(config.experts_per_token) / double(config.experts) : 1);
  }
  return bytes;
}

bool asks_for(const llm::EngineOptions& options, llm::DraftSource source) {
  const auto* given = std::get_if<llm::DraftSource>(&options.draft);
  return given != nullptr && *given == source;
}

}  // namespace

std::optional<llm::Model> drafter_for(const llm::Model& model, const llm::EngineOptions& options) {
  TORCH_CHECK_VALUE(as_mtp_head(model) == nullptr, "an MTP head can only be an engine's draft");
  if (const auto* drafter = std::get_if<llm::Model>(&options.draft)) {
    check_drafter(model, *drafter);
    return *drafter;
  }
  return asks_for(options, llm::DraftSource::kAuto) ? own_mtp_head(model) : std::nullopt;
}

Speculation::Speculation(const llm::Model& model, const std::optional<llm::Model>& drafter,
                         const llm::EngineOptions& options)
    : is_on_(drafter || asks_for(options, llm::DraftSource::kNgram)),
      has_drafter_(drafter.has_value()),
      fixed_count_(options.draft_tokens),
      is_on_cpu_(model.device().is_cpu()) {
  TORCH_CHECK_VALUE(fixed_count_.value_or(1) >= 1 && fixed_count_.value_or(1) < kMaxDecodeTokens,
                    "draft_tokens must be from 1 to ", kMaxDecodeTokens - 1, ", but is ",
                    fixed_count_.value_or(0));
  TORCH_CHECK_VALUE(is_on_ || !fixed_count_,
                    "draft_tokens needs a draft: an MTP head, n-grams or a smaller model");
  const llm::Config& config = model.config();
  expert_share_ =
      config.experts > 0 ? double(config.experts_per_token) / double(config.experts) : 1;
  const double step = bytes_of(model, 0, config.layers);
  if (!is_on_cpu_) idle_time_ = kTurnBytes / step;
  if (!drafter) return;
  draft_time_ =
      (as_mtp_head(*drafter) != nullptr ? bytes_of(*drafter, model.parts().weights.size(), 2)
                                        : bytes_of(*drafter, 0, drafter->config().layers)) /
      step;
}

double Speculation::time_of(int64_t rows) const {
  const double sets_of_experts = (1 - std::pow(1 - expert_share_, rows)) / expert_share_;
  return 1 + double(rows - 1) * (is_on_cpu_ ? kCpuRowTime : kGpuRowTime) +
         (sets_of_experts - 1) * kNewExpertsTime;
}

int64_t Speculation::limit_for(Sequence& sequence) const {
  const Drafting& drafting = sequence.drafting;
  // Tokens that were drawn ahead would be lost to the next mask.
  const bool has_changing_mask = drafting.mask_changed_at + 2 >= sequence.length();
  if (!sequence.is_decoding() || has_changing_mask || drafting.is_barred) return 0;
  if (!has_drafter_ && sequence.drafting.ngrams.continuation(sequence.tokens, 1).empty()) return 0;
  return std::min(
      {kMaxDecodeTokens - (sequence.length() - sequence.computed),
       sequence.max_tokens - sequence.generated() - 1,
       sequence.needs_long_rope() ? INT64_MAX : sequence.short_context - sequence.length()});
}

// The one that gives the most tokens in a time, at the sequences' own rates or an `assumed` one.
int64_t Speculation::best_count(const Choice& choice, int64_t batch,
                                std::optional<double> assumed) const {
  int64_t best = 0;
  int64_t rows = batch;
  auto tokens = double(batch);
  double best_rate = tokens / time_of(rows);
  for (int64_t count = 1; count < kMaxDecodeTokens; ++count) {
    for (const auto& [sequence, limit] : choice.candidates) {
      if (limit < count) continue;
      tokens += std::pow(assumed.value_or(sequence->drafting.acceptance()), count);
      ++rows;
    }
    const double rate = tokens / (time_of(rows) + idle_time_ + double(count) * draft_time_);
    if (rate > best_rate) best = count, best_rate = rate;
  }
  return best;
}

Speculation::Choice Speculation::choose(Running running) const {
  Choice choice;
  if (!is_on_ || std::ssize(running) > kMaxDraftingSequences) return choice;
  int64_t batch = 0;
  bool is_try_due = false;
  for (const std::shared_ptr<Sequence>& sequence : running) {
    if (sequence->has_ended) continue;
    ++batch;
    if (const int64_t limit = limit_for(*sequence); limit > 0) {
      choice.candidates.push_back({sequence.get(), limit});
      is_try_due |= sequence->length() >= sequence->drafting.next_try;
    }
  }
  if (choice.candidates.empty()) return choice;
  choice.count = fixed_count_ ? *fixed_count_ : best_count(choice, batch, std::nullopt);
  if (choice.count == 0 && is_try_due && best_count(choice, batch, kHopedAcceptance) > 0)
    choice.count = 1;
  return choice;
}

void Speculation::plan(Running running) const {
  const Choice choice = choose(running);
  for (const auto& [sequence, limit] : choice.candidates)
    sequence->drafting.wanted = std::min(limit, choice.count);
}

}  // namespace opkiln::runtime
