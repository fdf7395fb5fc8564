// Runs a sweep on the GPU. Params has the members `operands` and `workspace`.
#pragma once

#include <bit>

#include "kernels/sweep/columns.cuh"
#include "kernels/sweep/runs.cuh"

namespace opkiln::kernels::sweep {

// `start(phase, workspace)` launches one phase.
template <class Rule, class Params, class Plan, class Start>
void launch_phases(const Params& params, const Plan& plan, cuda::Launch shape, const Start& start) {
  const Workspace<Rule> workspace{static_cast<SummaryOf<Rule>*>(params.workspace), plan.chunks,
                                  params.operands.lines.count()};
  if (plan.is_whole) return start(Phase::kWhole, workspace);
  if constexpr (Rule::kTraits.summarizes) {
    start(Phase::kFirst, workspace);
    // About four chunks for each thread, whose loads are in flight together.
    const uint64_t down = std::bit_ceil<uint64_t>(ceil_div<int64_t>(plan.chunks, 4));
    const int across = kMergeThreads / min<uint64_t>(down, kMergeThreads);
    shape.blocks = ceil_div<int64_t>(workspace.lines, across);
    shape.threads = kMergeThreads;
    cuda::launch(merge_chunks<Rule, Params>, shape, params, workspace, across);
    if constexpr (!Rule::kTraits.factors_need_summary) return;
  }
  start(Phase::kLast, workspace);
}

template <class Rule, class Params>
void launch_rule(const Params& params, const char* action, Stream stream) {
  const Gpu gpu = current_gpu();
  const Lines& lines = params.operands.lines;
  const cuda::Launch base{.action = action, .stream = stream, .pdl = gpu.pdl};
  cuda::Launch shape = base;
  if (lines.form == Lines::Form::kRuns) {
    const RunsPlan plan = plan_runs(lines, params.operands.dtype, Rule::kTraits, gpu);
    shape.blocks = plan.blocks;
    shape.threads = plan.threads;
    shape.shared_bytes = plan.shared_bytes;
    if (plan.is_whole && plan.chunks > 1) shape.cluster_size = plan.chunks;
    return launch_phases<Rule>(params, plan, base, [&](Phase phase, const auto& workspace) {
      cuda::launch(sweep_runs<Rule, Params>, shape, params, plan, workspace, phase);
    });
  }
  const ColumnsPlan plan = plan_columns(lines, params.operands.dtype, Rule::kTraits, gpu);
  constexpr int kPack = cuda::Pack<typename Rule::Stored>::kSize;
  const auto kernel =
      plan.lanes == 1 ? sweep_columns<Rule, 1, Params> : sweep_columns<Rule, kPack, Params>;
  shape.threads = plan.across * plan.down;
  shape.shared_bytes = plan.shared_bytes;
  launch_phases<Rule>(params, plan, base, [&](Phase phase, const auto& workspace) {
    shape.blocks = plan.tiles *
                   (phase == Phase::kLast ? ceil_div(lines.middle, plan.chunk_rows) : plan.chunks);
    cuda::launch(kernel, shape, params, plan, workspace, phase);
  });
}

template <template <class> class Rule, class Params>
void launch(const Params& params, const char* action, Stream stream) {
  cuda::Floats::dispatch_with_float64(
      params.operands.dtype, [&]<class T>() { launch_rule<Rule<T>>(params, action, stream); });
}

}  // namespace opkiln::kernels::sweep
