#include "runtime/layers/rope.h"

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

}  // namespace

Rope::Rope(Loader& loader, int64_t head_dim, int64_t context, bool is_interleaved,
           bool rounds_yarn_ramp)
    : is_interleaved(is_interleaved), base(loader.settings.number("rope.freq_base", 10000)) {
  Settings& settings = loader.settings;
  settings.expect("rope.dimension_count", head_dim, "rotates only part of a head");
  settings.ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length"});
  const std::string kind = settings.text("rope.scaling.type").value_or("linear");
  if (kind != "none" && kind != "linear" && kind != "yarn")
    settings.refuse(" has ", kind, " RoPE scaling, which opkiln does not run");

  const double stated =
      settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1));
  const double factor = kind == "none" ? 1 : stated;
  const Ramp ramp =
      kind == "yarn" ? yarn_ramp(settings, head_dim, context, base, rounds_yarn_ramp) : Ramp();
  scale = settings.number("rope.scaling.attn_factor", 1);
  if (kind == "yarn") scale *= yarn_scale(settings, factor);

  // Llama 3.1 stores a divisor for each frequency.
  constexpr const char* kDivisors = "rope_freqs.weight";
  const bool has_divisors = settings.has_tensor(kDivisors);
  if (has_divisors) settings.use(kDivisors, {head_dim / 2});
  frequencies = loader.computed("frequencies", [=, base = base](const gguf::File& file) {
    std::vector<double> values(head_dim / 2);
    for (int64_t pair = 0; pair < head_dim / 2; ++pair) {
      const double share = ramp.slowed_share(pair);
      values[pair] = std::pow(base, -2.0 * pair / head_dim) * (1 - share + share / factor);
    }
    const at::Tensor plain = at::tensor(values, at::dtype(at::kDouble));
    return has_divisors ? plain.div(file.dense(kDivisors)) : plain;
  });
}

}  // namespace opkiln::runtime
