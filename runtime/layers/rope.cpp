#include "runtime/layers/rope.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace opkiln::runtime {
namespace {

// YaRN (arXiv:2309.00071) leaves alone the pairs that turn often in the original context, slows
// those that hardly turn by the whole factor, and blends between them.
struct Ramp {
  double slowed_share(int64_t pair) const {
    return 1 - strength * (1 - std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0));
  }

  double low = 0;
  double high = 0;
  double strength = 0;  // 0 is linear scaling
};

Ramp yarn_ramp(Settings& settings, int64_t head_dim, int64_t context, double base, bool rounds) {
  const double original = settings.number("rope.scaling.original_context_length", context);
  const auto pair_with = [&](double turns) {
    return head_dim * std::log(original / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
  };
  double low = pair_with(settings.number("rope.scaling.yarn_beta_fast", 32));
  double high = pair_with(settings.number("rope.scaling.yarn_beta_slow", 1));
  if (settings.text("rope.scaling.yarn_truncate").value_or(rounds ? "1" : "0") != "0") {
    low = std::floor(low);
    high = std::ceil(high);
  }
  settings.expect("rope.scaling.yarn_ext_factor", 1, "weakens YaRN's extrapolation");
  return {std::max(low, 0.0), std::min(high, head_dim - 1.0), 1};
}

double yarn_scale(Settings& settings, double factor) {
  const auto scale_for = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double usual =
      scale_for(1) / scale_for(settings.number("rope.scaling.yarn_log_multiplier", 0));
  // The converter puts both a replacement for the usual scale and a multiplier of it into this key.
  // Only a value that repeats the scale, or cancels it, shows which it is.
  const double stated = settings.number("rope.scaling.yarn_attn_factor", usual);
  if (std::abs(stated / usual - 1) < 1e-3) return stated;
  if (std::abs(stated * usual - 1) < 1e-3) return stated * usual;
  settings.refuse(" has ", stated, " for ", settings.architecture(),
                  ".rope.scaling.yarn_attn_factor, which could replace YaRN's scale of ", usual,
                  " or multiply it");
}

at::Tensor scaled_frequencies(int64_t dims, double base, double factor = 1, const Ramp& ramp = {}) {
  std::vector<double> values(dims / 2);
  for (int64_t pair = 0; pair < dims / 2; ++pair) {
    const double share = ramp.slowed_share(pair);
    values[pair] = std::pow(base, -2.0 * pair / dims) * (1 - share + share / factor);
  }
  return at::tensor(values, at::dtype(at::kDouble));
}

int64_t rotated_dims(Settings& settings, int64_t head_dim, bool may_be_partial) {
  constexpr const char* kKey = "rope.dimension_count";
  if (!may_be_partial) settings.expect(kKey, head_dim, "rotates only part of a head");
  const int64_t dims = settings.count(kKey, head_dim);
  if (dims != head_dim && (dims % 2 != 0 || dims > head_dim))
    settings.refuse(" rotates ", dims, " of a head's ", head_dim, " values");
  return dims;
}

}  // namespace

Rope Rope::load(Loader& loader, llm::Config& config, const RopeOptions& options) {
  constexpr const char* kLongDivisors = "rope_factors_long.weight";
  Settings& settings = loader.settings;
  const int64_t dims = rotated_dims(settings, config.head_dim, options.may_be_partial);
  const double base = settings.number("rope.freq_base", 10000);
  settings.ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length"});
  const bool is_long = options.may_be_long && settings.has_tensor(kLongDivisors);
  const std::string kind = settings.text("rope.scaling.type").value_or("linear");
  if (kind != "none" && kind != "linear" && kind != "yarn" && (kind != "longrope" || !is_long))
    settings.refuse(" has ", kind, " RoPE scaling, which opkiln does not run");

  const double stated =
      settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1));
  const double factor = kind == "linear" || kind == "yarn" ? stated : 1;
  const Ramp ramp = kind == "yarn"
                        ? yarn_ramp(settings, dims, config.context, base, options.rounds_yarn_ramp)
                        : Ramp();
  double scale = settings.number("rope.scaling.attn_factor", 1);
  if (kind == "yarn") scale *= yarn_scale(settings, factor);
  config.rope_base = base;
  config.rope_scale = scale;
  config.has_interleaved_rope = options.is_interleaved;

  // Llama 3.1, Gemma 4 and LongRoPE store a divisor for each frequency.
  const std::string divisors = is_long ? "rope_factors_short.weight" : "rope_freqs.weight";
  const bool has_divisors = is_long || settings.has_tensor(divisors);
  if (has_divisors) settings.use(divisors, {dims / 2});
  const auto divided = [=](const gguf::File& file, const std::string& name) {
    const at::Tensor plain = scaled_frequencies(dims, base, factor, ramp);
    return has_divisors ? plain.div(file.dense(name)) : plain;
  };
  Rope rope{.frequencies = loader.computed(
                "frequencies", [=](const gguf::File& file) { return divided(file, divisors); }),
            .is_interleaved = options.is_interleaved};
  if (is_long) {
    settings.use(kLongDivisors, {dims / 2});
    config.short_context = settings.count("rope.scaling.original_context_length");
    rope.long_shifts = loader.computed("long_frequency_shifts", [=](const gguf::File& file) {
      return divided(file, kLongDivisors).sub(divided(file, divisors));
    });
  }
  if (dims == config.head_dim || scale == 1) {
    rope.score_scale = scale * scale;
  } else {
    rope.query_scales =
        loader.computed("query_scales", [=, head_dim = config.head_dim](const gguf::File&) {
          at::Tensor scales = at::ones({head_dim}, at::kFloat);
          scales.narrow(0, 0, dims).fill_(scale * scale);
          return scales;
        });
  }
  return rope;
}

Rope Rope::load_for_windows(Loader& loader, int64_t head_dim) {
  loader.settings.expect("rope.dimension_count_swa", head_dim, "rotates only part of a head");
  const double base = loader.settings.number("rope.freq_base_swa", 10000);
  return {.frequencies = loader.computed("window_frequencies", [=](const gguf::File&) {
    return scaled_frequencies(head_dim, base);
  })};
}

void check_rope_sections(Settings& settings) {
  // Each section of a head turns by a position of its own, and in text the first three are equal.
  if (const std::vector<double> sections = settings.numbers("rope.dimension_sections");
      sections.size() > 3 && sections[3] != 0)
    settings.refuse(" has a fourth section in rope.dimension_sections, which opkiln does not run");
}

}  // namespace opkiln::runtime
