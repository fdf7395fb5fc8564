// Token sampling over rows of shape [batch, vocabulary].
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

namespace opkiln {

// A setting: not given, one number for all rows, or a tensor of one element or one for each row.
class OPKILN_API PerRow {
 public:
  PerRow() = default;
  PerRow(std::nullopt_t /*absent*/) {}
  PerRow(std::optional<at::Tensor> values) : value_(std::move(values)) {}
  PerRow(at::Tensor values) : value_(std::move(values)) {}
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  PerRow(Number value) : value_(at::Scalar(value)) {}

  // A number becomes a tensor on `device`.
  std::optional<at::Tensor> as_floats(at::Device device) const;
  std::optional<at::Tensor> as_integers(at::Device device) const;

 private:
  std::variant<std::optional<at::Tensor>, at::Scalar> value_;
};

OPKILN_API at::Tensor top_k_sampling_from_probs(const at::Tensor& probs, const PerRow& top_k,
                                                const std::optional<at::Generator>& generator = {});
OPKILN_API at::Tensor top_p_sampling_from_probs(const at::Tensor& probs, const PerRow& top_p,
                                                const std::optional<at::Generator>& generator = {});

// Returns the tokens (int64) and their log-probabilities (float32).
OPKILN_API std::tuple<at::Tensor, at::Tensor> sample(
    const at::Tensor& logits, const PerRow& temperature = {}, const PerRow& top_k = {},
    const PerRow& top_p = {}, const PerRow& min_p = {},
    const std::optional<at::Generator>& generator = {});

// A row's token depends only on its scores, settings, seed and offset. `seed` is [batch].
OPKILN_API std::tuple<at::Tensor, at::Tensor> sample_seeded(
    const at::Tensor& scores, const at::Tensor& seed, const PerRow& offset = {},
    const PerRow& temperature = {}, const PerRow& top_k = {}, const PerRow& top_p = {},
    const PerRow& min_p = {}, bool from_probs = false);

// The tokens of sample_seeded. Top-p is quicker when no log-probability is wanted.
OPKILN_API at::Tensor sample_tokens_seeded(const at::Tensor& scores, const at::Tensor& seed,
                                           const PerRow& offset = {},
                                           const PerRow& temperature = {}, const PerRow& top_k = {},
                                           const PerRow& top_p = {}, const PerRow& min_p = {},
                                           bool from_probs = false);

// logits / temperature in float32, and -inf where a token is dropped.
OPKILN_API at::Tensor filter_logits(const at::Tensor& logits, const PerRow& temperature = {},
                                    const PerRow& top_k = {}, const PerRow& top_p = {},
                                    const PerRow& min_p = {});

}  // namespace opkiln
