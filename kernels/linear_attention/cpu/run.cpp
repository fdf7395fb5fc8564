// Shares out the sequences' heads or channels among threads, which claim them as they come free.

#include <algorithm>
#include <atomic>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/ragged.h"
#include "kernels/cpu/types.h"
#include "kernels/linear_attention/cpu/cpu_tier.h"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kChannelsPerTask = 256;

// Calls `body.operator()<tier>(sequence, part)`, and fills the other rows of `out`.
template <class Params, class Body>
void run_sequences(const Params& p, int parts, int64_t cost_per_token, int64_t width, Body body) {
  const Batch& batch = p.batch;
  const int64_t tasks = int64_t{batch.sequences} * parts;
  const int threads = cpu::thread_count();
  std::atomic<int64_t> claimed = 0;
  cpu::parallel_for(threads, batch.tokens * cost_per_token / threads + 1, [&](int64_t, int64_t) {
    for (int64_t task = claimed++; task < tasks; task = claimed++) {
      const Sequence sequence = batch.at(static_cast<int>(task / parts));
      if (!sequence.is_computed) continue;
      cpu::dispatch_tier(cpu::best_tier(), [&]<cpu::Tier kTier>() {
        body.template operator()<kTier>(sequence, static_cast<int>(task % parts));
      });
    }
  });

  cpu::Floats::dispatch(p.dtype, [&]<class T>() {
    const auto fill = [&](int first, int count, float value) {
      std::fill_n(static_cast<T*>(p.out) + first * width, count * width, T(value));
    };
    for (int index = 0; index < batch.sequences; ++index) {
      const Sequence sequence = batch.at(index);
      if (!sequence.is_computed) fill(sequence.first, sequence.length, sequence.filling);
    }
    cpu::for_each_stray_token(
        batch, [&](int token, bool is_padding) { fill(token, 1, is_padding ? 0 : math::kNan); });
  });
}

}  // namespace

void run_cpu(const ConvParams& p) {
  run_sequences(p, ceil_div(p.channels, kChannelsPerTask), int64_t{p.channels} * p.width,
                p.channels, [&]<cpu::Tier kTier>(const Sequence& sequence, int part) {
                  const int first = part * kChannelsPerTask;
                  convolve<kTier>(p, sequence, {first, min(first + kChannelsPerTask, p.channels)});
                });
}

void run_cpu(const DeltaParams& p) {
  const int64_t width = int64_t{p.value_heads} * p.value_dim;
  run_sequences(p, p.value_heads, width * p.key_dim, width,
                [&]<cpu::Tier kTier>(const Sequence& sequence, int head) {
                  run_head<kTier>(p, sequence, head);
                });
}

}  // namespace opkiln::kernels::linear_attention
