// Plans float32 products by estimating each candidate's time. The constants are a least-squares fit
// to every tile and several splits of 60 shapes on an H100; elsewhere only their ratios matter.

#include "kernels/matmul/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace opkiln::kernels::matmul {
namespace {

constexpr double kMemoryEfficiency = 0.8055;  // the share of the peak bandwidth that kernels reach
constexpr double kLoadMicroseconds = 0.6;     // that a block waits in each step when it is alone
constexpr double kPanelStepMicroseconds = 0.91;
constexpr double kPanelFixedSteps = 3.7;
// More splits leave the kernel that adds them waiting on long chains of reads.
constexpr int64_t kMaxSplits = 256;
// The tensor-core kernel adds this much K into one float32 sum. Rounding errors grow with it.
constexpr int64_t kMaxChunkK = 8192;
// A 16-bit part has the whole K, and one tile of this much still fits.
constexpr int64_t kMax16BitK = int64_t{1} << 19;

template <class Choice>
struct Timed {
  Choice choice{};
  double microseconds = std::numeric_limits<double>::infinity();

  void consider(const Choice& other, double other_microseconds) {
    if (other_microseconds < microseconds) *this = {other, other_microseconds};
  }
};

double memory_microseconds(double bytes, const Gpu& gpu) {
  return bytes / (kMemoryEfficiency * gpu.bytes_per_microsecond);
}

int64_t result_bytes(const Shape& shape) { return 4 * shape.batch * shape.m * shape.n; }
double operand_bytes(const Shape& shape) {
  return 4.0 * shape.batch * (shape.m + shape.n) * shape.k;
}

int64_t allowed_splits(const Shape& shape, int64_t wanted) {
  return std::max<int64_t>(
      1, std::min({wanted, kMaxSplits, kMaxPartialSumBytes / result_bytes(shape)}));
}

double reduce_microseconds(const Shape& shape, int64_t splits, const Gpu& gpu) {
  return splits == 1 ? 0 : 1.6 + memory_microseconds(0.7 * splits * result_bytes(shape), gpu);
}

Timed<TiledPlan> best_tiled(const Shape& shape, const Gpu& gpu) {
  Timed<TiledPlan> best;
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    const Tile& tile = kTiles[index];
    const bool swaps = tile.rows < tile.columns && shape.n < shape.m;
    const int64_t tiles =
        tile.count_in(swaps ? Shape{shape.batch, shape.n, shape.m, shape.k} : shape);
    const int resident = tile.blocks_per_sm;
    for (const int64_t fill : {0, 1, 2, resident, 2 * resident}) {
      const int64_t wanted = allowed_splits(shape, fill * gpu.sms / tiles);
      const int64_t steps = ceil_div<int64_t>(ceil_div(shape.k, wanted), tile.tile_k);
      const TiledPlan plan{index, swaps, steps * tile.tile_k};
      const int64_t splits = plan.splits(shape);
      const auto blocks = ceil_div<int64_t>(tiles * splits, gpu.sms);

      const double busy = blocks * (steps + tile.fixed_steps) * tile.step_microseconds;
      const double waiting = kLoadMicroseconds * ceil_div<int64_t>(blocks, resident) * steps;
      const double moving =
          memory_microseconds(operand_bytes(shape) + splits * result_bytes(shape), gpu);
      const double computing = std::sqrt(busy * busy + waiting * waiting);
      // Among tiles that all wait for memory, the least busy is the safest.
      best.consider(plan, 1.4 + std::max(computing, moving) + 0.01 * computing +
                              reduce_microseconds(shape, splits, gpu));
    }
  }
  return best;
}

int64_t panel_tiles(const Format& format, const Shape& shape) {
  return shape.batch * ceil_div<int64_t>(shape.m, kPanelRows) *
         ceil_div<int64_t>(shape.n, format.columns);
}

int64_t a_bytes(const Format& format, const Shape& part) {
  return format.bytes(part.batch, part.m, kPanelRows, part.k);
}
int64_t b_bytes(const Format& format, const Shape& part) {
  return format.bytes(part.batch, part.n, format.columns, part.k);
}

// Halves the batch, and then the longest side, until the panels fit.
Shape fitting_part(const Format& format, Shape part, bool may_cut_k) {
  const auto halve = [](int64_t& size, int64_t unit) {
    size = round_up(ceil_div<int64_t>(size, 2), unit);
  };
  while (a_bytes(format, part) + b_bytes(format, part) > kMaxPanelBytes) {
    if (part.batch > 1) {
      halve(part.batch, 1);
    } else if (may_cut_k && part.k >= std::max(part.m, part.n)) {
      halve(part.k, format.tile_k);
    } else if (part.n > std::max<int64_t>(part.m, format.columns)) {
      halve(part.n, format.columns);
    } else {
      halve(part.m, kPanelRows);
    }
  }
  return part;
}

Timed<int64_t> best_panel_splits(const Shape& shape, const Gpu& gpu) {
  constexpr Format kFormat = format_for(4);
  const int64_t tiles = panel_tiles(kFormat, shape);
  const auto steps = ceil_div<int64_t>(shape.k, kFormat.tile_k);
  const double packing = memory_microseconds(
      operand_bytes(shape) + a_bytes(kFormat, shape) + b_bytes(kFormat, shape), gpu);
  const int64_t count = gpu.sms;

  Timed<int64_t> best;
  for (const int64_t wanted : std::initializer_list<int64_t>{1, 2, 4, count / 2 / tiles,
                                                             count / tiles, 2 * count / tiles}) {
    const int64_t splits = allowed_splits(shape, std::min(wanted, steps / 4));
    const double multiplying = ceil_div(tiles * splits, count) *
                               (ceil_div(steps, splits) + kPanelFixedSteps) *
                               kPanelStepMicroseconds;
    best.consider(splits,
                  3.2 + packing + multiplying + 1.2 * reduce_microseconds(shape, splits, gpu));
  }
  return best;
}

Plan plan_panels(const Format& format, const Shape& part, int64_t splits) {
  return {.route = Route::kPanels,
          .panels = {part, splits},
          .a_panel_bytes = a_bytes(format, part),
          .b_panel_bytes = b_bytes(format, part)};
}

int64_t partial_sum_bytes(const Shape& shape, int64_t splits) {
  return splits == 1 ? 0 : round_up<int64_t>(splits * result_bytes(shape), 16);
}

Plan plan_float32(const Shape& shape, const Gpu& gpu) {
  const Timed<TiledPlan> tiled = best_tiled(shape, gpu);
  const Timed<int64_t> panels = gpu.wgmma ? best_panel_splits(shape, gpu) : Timed<int64_t>{};
  if (tiled.microseconds <= panels.microseconds) {
    return {.route = Route::kTiled,
            .tiled = tiled.choice,
            .partial_sum_bytes = partial_sum_bytes(shape, tiled.choice.splits(shape))};
  }

  constexpr Format kFormat = format_for(4);
  const int64_t splits = panels.choice;
  Shape part = shape;
  part.k =
      round_up<int64_t>(ceil_div(shape.k, ceil_div(shape.k, kMaxChunkK * splits)), kFormat.tile_k);
  Plan plan = plan_panels(kFormat, fitting_part(kFormat, part, /*may_cut_k=*/true), splits);
  plan.partial_sum_bytes = partial_sum_bytes(shape, splits);
  plan.suspect_bytes =
      splits * panel_tiles(kFormat, shape) * static_cast<int64_t>(sizeof(Suspects));
  return plan;
}

// cuBLAS has its Hopper kernels only for matrices whose lines all start on 16 bytes.
bool has_aligned_lines(const Operand& operand) {
  const int64_t line_stride = operand.k_stride == 1 ? operand.row_stride : operand.k_stride;
  return reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 && line_stride % 8 == 0 &&
         operand.batch_stride % 8 == 0;
}

}  // namespace

Plan plan_for(const Params& params, const Gpu& gpu) {
  if (params.is_plain || params.dtype == DType::kFloat64) return {};
  if (params.dtype == DType::kFloat32) return plan_float32(params.shape, gpu);
  if (!beats_cublas(params, gpu)) return {};
  constexpr Format kFormat = format_for(2);
  return plan_panels(kFormat, fitting_part(kFormat, params.shape, /*may_cut_k=*/false), 1);
}

bool beats_cublas(const Params& params, const Gpu& gpu) {
  const Shape& shape = params.shape;
  const bool is_aligned =
      has_aligned_lines(params.a) && has_aligned_lines(params.b) && shape.n % 8 == 0;
  // Packing and padding have to be repaid, and the tiles have to fill a good part of the card.
  const bool is_large = std::min({shape.m, shape.n, shape.k}) >= 128 &&
                        1.0 * shape.m * shape.n * shape.k >= 1e9 &&
                        4 * panel_tiles(format_for(2), shape) >= gpu.sms;
  return gpu.wgmma && !is_aligned && is_large && shape.k <= kMax16BitK;
}

}  // namespace opkiln::kernels::matmul
