#pragma once

#include "kernels/attention/sequence.h"
#include "kernels/attention/softmax_merge.h"
#include "kernels/cpu/tier.h"

namespace opkiln::kernels::attention {

// The most rows of a task. More share each tile's conversion to float32, but outgrow the cache.
inline constexpr int kCpuRows = 64;

// One row's online softmax.
struct RowState : SoftmaxState {
  alignas(64) float acc[kMaxDims];
};

// Gives each of the task's rows its state after the task's keys, whose pages have been checked.
// Works on the calling thread.
template <cpu::Tier kTier>
void run_task(const Params& p, const Task& task, RowState* states);

}  // namespace opkiln::kernels::attention
