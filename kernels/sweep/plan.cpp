#include "kernels/sweep/plan.h"

#include <algorithm>
#include <bit>

namespace opkiln::kernels::sweep {
namespace {

constexpr int kPackBytes = 16;
constexpr int kWarpSize = 32;
// What a thread holds. More spreads the cost of merging, and less keeps more threads resident. On
// long lines 256 beats 128 by up to a third: the blocks are smaller, so more of them overlap.
constexpr int kThreadBytes = 256;
// What a block holds if it has the choice. Smaller ones overlap their loads and stores better.
constexpr int kBlockBytes = 32768;
// The two where nothing is merged, or a few lines must fill the card.
constexpr int kSmallThreadBytes = 64;
constexpr int kSmallBlockBytes = 8192;

int compute_bytes(DType dtype) { return std::max(size_of(dtype), 4); }

int64_t next_power_of_two(int64_t value) { return std::bit_ceil(static_cast<uint64_t>(value)); }

}  // namespace

RunsPlan plan_runs(const Lines& given, DType dtype, const Traits& rule, const Gpu& gpu) {
  const Lines lines = goes_run_by_run(given, dtype, rule) ? given.run_by_run() : given;
  const int64_t pack = kPackBytes / size_of(dtype);
  const int64_t slot_bytes = kPackBytes * rule.inputs;
  const int summary_bytes = kRunSummaries * rule.summary_size * compute_bytes(dtype);

  RunsPlan plan{.lines = lines};
  plan.run_slots = (lines.inner + (lines.inner % pack == 0 ? 0 : 2 * pack - 2)) / pack;
  const int64_t slots = plan.run_slots * lines.outer;
  const int64_t bytes = slots * slot_bytes;

  const bool is_light =
      !rule.summarizes || lines.count() * ceil_div<int64_t>(bytes, kBlockBytes) < 2 * gpu.sms;
  plan.chunks = ceil_div<int64_t>(bytes, is_light ? kSmallBlockBytes : kBlockBytes);
  plan.is_whole = plan.chunks == 1;
  if (rule.factors_need_summary) {
    const int64_t cluster_size = std::min<int64_t>(plan.chunks, gpu.max_cluster_size);
    // Two blocks must fit on an SM of the cards that have clusters.
    const int room =
        (gpu.has_clusters() ? gpu.shared_bytes / 2 - 1024 : gpu.shared_bytes) - summary_bytes;
    plan.is_whole = ceil_div(slots, cluster_size) * slot_bytes <= room;
    if (plan.is_whole) plan.chunks = cluster_size;
  }
  plan.chunk_slots = static_cast<int>(ceil_div(slots, plan.chunks));

  const int64_t wanted =
      ceil_div<int64_t>(plan.chunk_slots * slot_bytes, is_light ? kSmallThreadBytes : kThreadBytes);
  if (wanted <= kWarpSize && plan.chunks == 1) {
    // With fewer than four threads, each of a warp's loads would touch too many cache lines.
    plan.width = next_power_of_two(std::max<int64_t>(wanted, std::min(plan.chunk_slots, 4)));
    plan.threads = 4 * kWarpSize;
  } else {
    plan.width = std::min<int64_t>(round_up<int64_t>(wanted, kWarpSize), kMaxRunThreads);
    plan.threads = plan.width;
  }
  const int64_t lines_per_block = plan.threads / plan.width;
  plan.blocks = ceil_div(lines.count(), lines_per_block) * plan.chunks;
  plan.shared_bytes = lines_per_block * plan.chunk_slots * slot_bytes + summary_bytes;
  return plan;
}

ColumnsPlan plan_columns(const Lines& lines, DType dtype, const Traits& rule, const Gpu& gpu) {
  // A thread's turns at loading. Fewer do not repay a block's start or a chunk's summary.
  constexpr int64_t kMinTurns = 4;
  // As many as the registers hold at once, so that the first launch is one wave.
  constexpr int64_t kBlocksPerSm = 2;

  ColumnsPlan plan{};
  const int pack = kPackBytes / size_of(dtype);
  plan.lanes = lines.inner % pack == 0 ? pack : 1;
  const int64_t rows = rows_in_flight(plan.lanes);
  const int64_t columns = lines.count() / plan.lanes;
  const int64_t min_down =
      std::clamp<int64_t>(lines.middle / (2 * kMinTurns * rows), 1, kColumnThreads / kWarpSize);
  plan.tiles = ceil_div(columns, kColumnThreads / min_down);
  plan.across = ceil_div(columns, plan.tiles);
  plan.down = std::min<int64_t>(kColumnThreads / plan.across, ceil_div(lines.middle, rows));

  const int64_t turn = plan.down * rows;
  plan.chunks = std::clamp<int64_t>(kBlocksPerSm * gpu.sms / plan.tiles, 1,
                                    ceil_div(lines.middle, kMinTurns * turn));
  plan.chunk_rows = turn;
  plan.is_whole = plan.chunks == 1 && rule.summarizes;
  const int values = rule.factor_count + (rule.summarizes ? plan.down * rule.summary_size : 0);
  plan.shared_bytes = plan.across * plan.lanes * values * compute_bytes(dtype);
  return plan;
}

int64_t workspace_bytes(const Operands& operands, const Traits& rule, const Gpu& gpu) {
  const auto bytes = [&](const auto& plan) -> int64_t {
    if (plan.is_whole || !rule.summarizes) return 0;
    return (plan.chunks + 1) * operands.lines.count() * rule.summary_size *
           compute_bytes(operands.dtype);
  };
  return operands.lines.form == Lines::Form::kRuns
             ? bytes(plan_runs(operands.lines, operands.dtype, rule, gpu))
             : bytes(plan_columns(operands.lines, operands.dtype, rule, gpu));
}

}  // namespace opkiln::kernels::sweep
