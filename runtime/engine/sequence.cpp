#include "runtime/engine/sequence.h"

#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "runtime/gguf/utf8.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kMaxSamples = 4096;
constexpr int64_t kMaxLogprobs = 1024;
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 4096;

// SplitMix64, so that a request's samples do not repeat those of a neighbouring seed.
int64_t seed_of(uint64_t seed, uint64_t sample) {
  if (sample > 0) {
    seed += sample * 0x9e3779b97f4a7c15;
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 27) * 0x94d049bb133111eb;
    seed ^= seed >> 31;
  }
  return static_cast<int64_t>(seed & INT64_MAX);
}

void check_range(const char* name, int64_t value, int64_t low, int64_t high) {
  TORCH_CHECK_VALUE(value >= low && value <= high, name, " must be from ", low, " to ",
                    grouped(high), ", but is ", value);
}

void check_numbers(const llm::Request& request) {
  TORCH_CHECK_VALUE(request.max_tokens >= (request.prompt_logprobs ? 0 : 1),
                    "max_tokens must be at least 1, or 0 with prompt_logprobs, but is ",
                    request.max_tokens);
  for (const auto& [name, value] : {std::pair{"temperature", request.temperature},
                                    {"top_p", request.top_p},
                                    {"min_p", request.min_p}})
    TORCH_CHECK_VALUE(!std::isnan(value), name, " must be a number, but is nan");
  for (const auto& [name, value] : {std::pair{"repetition_penalty", request.repetition_penalty},
                                    {"presence_penalty", request.presence_penalty},
                                    {"frequency_penalty", request.frequency_penalty}})
    TORCH_CHECK_VALUE(std::abs(value) <= 1e6, name, " must be at most a million, but is ", value);
  TORCH_CHECK_VALUE(request.repetition_penalty >= 1e-6,
                    "repetition_penalty must be positive, where 1 is off, but is ",
                    request.repetition_penalty);
  check_range("n", request.n, 1, kMaxSamples);
}

void check_tokens(const llm::Request& request, const llm::Config& config) {
  const int64_t longest = config.context - (request.max_tokens > 0);
  TORCH_CHECK_VALUE(!request.prompt.empty() && std::ssize(request.prompt) <= longest,
                    "the prompt has ", grouped(request.prompt.size()),
                    " tokens, but must have from 1 to ", grouped(longest),
                    " to fit the model's context");
  const auto check_token = [&](const char* name, int64_t token) {
    TORCH_CHECK_VALUE(token >= 0 && token < config.vocabulary, name, " has the token ", token,
                      ", outside the model's vocabulary of ", grouped(config.vocabulary));
  };
  for (const int64_t token : request.prompt) check_token("the prompt", token);
  for (const auto& [token, bias] : request.logit_bias) {
    check_token("logit_bias", token);
    TORCH_CHECK_VALUE(bias <= 1e30, "logit_bias must have finite numbers or -inf, but has ", bias);
  }
  check_range("logprobs", request.logprobs.value_or(0), 0,
              std::min(kMaxLogprobs, config.vocabulary));
}

void check_stops(const llm::Request& request, const llm::Vocabulary& vocabulary) {
  TORCH_CHECK_VALUE(request.stop_strings.size() <= kMaxStopStrings, "stop may have at most ",
                    kMaxStopStrings, " strings, but has ", request.stop_strings.size());
  for (const std::string& stop : request.stop_strings) {
    TORCH_CHECK_VALUE(!stop.empty() && stop.size() <= kMaxStopBytes && as_utf8(stop) == stop,
                      "a string in stop must be UTF-8 of 1 to ", kMaxStopBytes, " bytes");
    TORCH_CHECK_VALUE(!vocabulary.pieces.empty(),
                      "a string in stop needs a vocabulary, and the model's file has none");
  }
}

}  // namespace

at::Tensor mask_bits(const at::Tensor& mask, int64_t vocabulary) {
  if (!mask.defined()) return mask;
  const int64_t words = (vocabulary + 31) / 32;
  const bool is_bool = mask.scalar_type() == at::kBool;
  TORCH_CHECK_VALUE((is_bool || mask.scalar_type() == at::kInt) && mask.dim() > 0 &&
                        mask.numel() == mask.size(-1) &&
                        mask.numel() == (is_bool ? vocabulary : words),
                    "mask must be bool [", vocabulary, "] or int32 [", words, "], but is ",
                    mask.scalar_type(), " ", mask.sizes());
  const at::Tensor dense = mask.cpu().flatten().clone(at::MemoryFormat::Contiguous);
  if (!is_bool) return dense.view(at::kByte);
  at::Tensor bits = at::zeros({4 * words}, at::dtype(at::kByte));
  const auto* from = static_cast<const uint8_t*>(dense.const_data_ptr());
  auto* to = bits.mutable_data_ptr<uint8_t>();
  for (int64_t token = 0; token < vocabulary; ++token)
    to[token / 8] |= (from[token] != 0) << token % 8;
  return bits;
}

llm::Request checked(llm::Request request, const llm::Model& model) {
  check_numbers(request);
  check_tokens(request, model.config());
  check_stops(request, model.vocabulary());
  if (request.adapter) {
    const llm::Adapter::Parts& adapter = *request.adapter->parts();
    const at::Tensor& factor = adapter.sites[0].a;
    TORCH_CHECK_VALUE((adapter.network == model.parts().network ||
                       adapter.network->description == model.parts().network->description) &&
                          factor.device() == model.device() &&
                          factor.scalar_type() == model.dtype(),
                      "adapter was loaded for another model, device or dtype");
  }
  // A control token has no text, so only its number can match.
  const llm::Vocabulary& vocabulary = model.vocabulary();
  for (const std::string& stop : request.stop_strings) {
    if (const auto found = vocabulary.controls.find(stop); found != vocabulary.controls.end()) {
      if (!request.stop_tokens) request.stop_tokens = vocabulary.end_tokens;
      request.stop_tokens->insert(found->second);
    }
  }
  request.mask = mask_bits(request.mask, model.config().vocabulary);
  request.top_k = std::clamp<int64_t>(request.top_k, 0, model.config().vocabulary);
  if (!request.seed)
    request.seed = at::randint(INT64_MAX, {}, at::dtype(at::kLong)).item<int64_t>();
  return request;
}

Sequence::Sequence(const llm::Model& model, std::shared_ptr<const llm::Request> given, int64_t id,
                   int64_t sample)
    : request(std::move(given)),
      id(id),
      sample(sample),
      seed(seed_of(*request->seed, sample)),
      max_tokens(std::max<int64_t>(
          std::min(request->max_tokens, model.config().context - prompt_length()), 1)),
      short_context(model.config().short_context.value_or(INT64_MAX)),
      tokens(request->prompt),
      mask(request->mask),
      channels(model.vocabulary(), tokens) {
  if (request->prompt_logprobs && sample == 0) prompt_logprobs.resize(prompt_length() - 1);
  if (request->repetition_penalty != 1) {
    for (const int64_t token : tokens) seen[token];
  }
  // After a control token a text starts, and the space that the encoder would add is not part of
  // it.
  const llm::Vocabulary& vocabulary = model.vocabulary();
  text = TextStream(vocabulary.has_space_prefix && vocabulary.piece(tokens.back()).empty());
}

llm::Output Sequence::accept(int64_t token, const llm::Vocabulary& vocabulary) {
  llm::Output output{
      .request = id, .sample = sample, .prompt_logprobs = std::move(prompt_logprobs)};
  prompt_logprobs.clear();
  if (request->max_tokens == 0) {
    output.finish = llm::Finish::kLength;
    return output;
  }
  output.token = tokens.emplace_back(token);
  if (has_penalties()) ++seen[token];
  const std::set<int64_t>& ends =
      request->stop_tokens ? *request->stop_tokens : vocabulary.end_tokens;
  const bool is_end = ends.contains(token);
  const bool is_last = is_end || generated() == max_tokens;
  Channels::Bytes bytes = is_end ? Channels::Bytes() : channels.add(token, vocabulary.piece(token));
  if (is_last) bytes.text += channels.rest();
  output.text = text.add(bytes.text, request->stop_strings, is_last);
  output.reasoning = reasoning.add(bytes.reasoning, {}, is_last);
  if (is_end || text.has_stopped()) {
    output.finish = llm::Finish::kStop;
  } else if (is_last) {
    output.finish = llm::Finish::kLength;
  }
  return output;
}

llm::Output Sequence::fail(std::string error) {
  return {.request = id,
          .sample = sample,
          .text = text.add(channels.rest(), request->stop_strings, /*is_last=*/true),
          .finish = llm::Finish::kError,
          .error = std::move(error)};
}

}  // namespace opkiln::runtime
