#pragma once

#include <cstdint>

#include "kernels/cpu/tier.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {

// Dequantization is shared out in stretches of a row, so that one long row uses every thread.
inline constexpr int64_t kCpuStretch = 1024;
// The most rows of x that run_range takes. More would dequantize less, but outgrow the cache.
inline constexpr int64_t kCpuXRows = 128;

// Each works on the calling thread: on stretches, blocks and weight rows [begin, end).
template <cpu::Tier kTier>
void run_range(const DequantizeParams& params, int64_t begin, int64_t end);
template <cpu::Tier kTier>
void run_range(const SplitDequantizeParams& params, int64_t begin, int64_t end);
template <cpu::Tier kTier>
void run_range(const GemmParams& params, int64_t begin, int64_t end);

}  // namespace opkiln::kernels::gguf
