// How gemv/mainloop.cuh shares out a product.

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/gguf/plan/plan.h"

namespace opkiln::kernels::gguf {
namespace {

// Fewer leave memory idle. With more, some SMs starve the others, and the last one ends later.
constexpr int kBytesInFlight = 56 * 1024;
constexpr int kBytesInFlightForTwoOctets = 48 * 1024;  // on Hopper
// A bulk copy takes about 40 ns to start, however short it is.
constexpr int kLeastBulkBytes = 768;
constexpr int kSumBytes = 128;  // of one warp, tile and pair of rows of x

// Bulk copies widen each row to multiples of 16 bytes, and cannot fill up a span with zeros.
bool allows_bulk_copies(const Weight& weight, const Layout& layout) {
  const int64_t bytes = (weight.rows - 1) * weight.row_stride +
                        weight.columns / layout.block_values * layout.block_bytes;
  return weight.columns % kSpan == 0 &&
         (reinterpret_cast<uintptr_t>(weight.data) + bytes) % 16 == 0;
}

// Splitting the depth halves what a block reads of x. With many tiles x counts for little, and
// twice the sums would crowd the ring.
int splits_for(int64_t tiles, int spans, int passes, const Gpu& gpu) {
  const int64_t share = ceil_div<int64_t>(tiles * passes, gpu.multiprocessors);
  const bool costs_a_wave = passes > 1 && 2 * tiles * passes > gpu.multiprocessors;
  return gpu.hopper && spans >= 12 && share <= 8 && !costs_a_wave ? 2 : 1;
}

// The work of one of `multiprocessors`, in bytes for each span.
int64_t load_of(const Weight& weight, int multiprocessors, int splits) {
  return ceil_div<int64_t>(tiles_of(weight), multiprocessors / splits) *
         span_bytes_of(layout_of(weight.type));
}

// What follows from x alone.
FewRowsPlan plan_passes(const Product& product) {
  FewRowsPlan plan{};
  plan.octets = size_of(product.dtype) == 2 && product.rows > 8 ? 2 : 1;
  plan.passes = ceil_div<int>(product.rows, 8 * plan.octets);
  plan.pairs = ceil_div(lesser<int>(product.rows, 8 * plan.octets), 2);
  plan.pairs_log2 = std::bit_width<unsigned>(plan.pairs - 1);
  return plan;
}

// `share` is an SM's tiles. Returns whether two teams would be done after a few steps.
bool plan_phases(FewRowsPlan& plan, const Product& product, const Gpu& gpu, int64_t share) {
  const Layout& layout = layout_of(product.weight.type);
  const int element_bytes = size_of(product.dtype);
  const int span_bytes = span_bytes_of(layout);
  const int row_spans = plan.split_columns / kSpan;
  const bool may_copy_in_bulk = gpu.hopper && allows_bulk_copies(product.weight, layout);

  // Nine to eleven spans in two phases would leave most of eight warps idle.
  const int bulk_warps = FewRowsPlan::most_warps(element_bytes, plan.octets, true);
  const bool needs_more_warps = may_copy_in_bulk && bulk_warps < 16 && row_spans > 8 &&
                                row_spans <= bulk_warps && span_bytes < 256 &&
                                row_spans * span_bytes >= kLeastBulkBytes;
  const int most_warps =
      gpu.hopper ? FewRowsPlan::most_warps(element_bytes, plan.octets, needs_more_warps) : 8;

  // Wide phases take fewer copies. Narrow ones start sooner, which counts where a step or x is
  // large, or where the block is brief.
  const bool is_brief =
      share > 1 && row_spans > 8 && share * row_spans <= 48 && (gpu.hopper || plan.pairs == 1);
  const bool is_one_phase = row_spans <= most_warps && span_bytes < 256;
  const bool is_wide =
      plan.pairs == 1 ? !is_brief && (is_one_phase || span_bytes < 200) : is_one_phase && share > 8;
  plan.spans =
      ceil_div(row_spans, ceil_div(row_spans, is_wide || needs_more_warps ? most_warps : 8));
  plan.pitch = pitch_for(plan.spans * span_bytes, layout.alignment);
  plan.x_pitch = (plan.spans * kSpan + 16) * element_bytes;  // the padding avoids bank conflicts
  plan.copies_in_bulk = may_copy_in_bulk && plan.pitch >= kLeastBulkBytes;

  // Half a warp stores each pair of rows of x.
  const int least_teams = ceil_div(1 << plan.pairs_log2, 2 * plan.spans);
  plan.teams = greater<int>(lesser<int64_t>(most_warps / plan.spans, share), least_teams);
  plan.tiles_at_once = 2 * plan.warps() >> plan.pairs_log2;
  return is_brief;
}

// `gpu` has the multiprocessors that this product gets.
FewRowsPlan plan_blocks(const Product& product, const Gpu& gpu, int splits) {
  FewRowsPlan plan = plan_passes(product);
  plan.splits = splits;
  plan.split_columns = ceil_div(spans_of(product.weight), splits) * kSpan;
  const int64_t tiles = tiles_of(product.weight);
  const int64_t wave = greater(gpu.multiprocessors / (plan.passes * splits), 1);
  const int64_t share = ceil_div(tiles, wave);
  const bool is_brief = plan_phases(plan, product, gpu, share);

  const int stage_bytes = FewRowsPlan::kTileRows * plan.pitch;
  const int tile_bytes = plan.warps() * plan.pairs * kSumBytes;
  plan.x_rows_per_step = stage_bytes / plan.x_pitch;
  plan.steps_prefetched = share > 4 && 3 * stage_bytes <= kBytesInFlight ? 3 : 2;
  const int in_flight =
      gpu.hopper && plan.octets == 2 ? kBytesInFlightForTwoOctets : kBytesInFlight;
  plan.steps_in_flight =
      is_brief ? 2 : std::clamp(in_flight / stage_bytes, 2, FewRowsPlan::kMostStages / 2);

  // Where x comes again and again, it has stages of its own. The ring gives up most of its stages
  // if the sums of one wave then fit, and otherwise a quarter of the room.
  const int x_rows = lesser<int>(product.rows, 8 * plan.octets);
  const bool has_phases = plan.spans * kSpan < plan.split_columns;
  const int spare =
      (has_phases ? ceil_div(x_rows, plan.x_rows_per_step) + 1 : 0) + (gpu.hopper ? 1 : 0);
  const int wanted = greater(plan.steps_in_flight + spare, plan.teams + 1);
  const int room = gpu.shared_bytes - FewRowsPlan::kFixedBytes;
  const int least_stages = gpu.hopper || share <= 16 ? 2 : 3;
  const bool fits_one_wave = share * tile_bytes + least_stages * stage_bytes <= room;
  const int reserved = lesser<int64_t>(fits_one_wave ? room : room / 4, share * tile_bytes);
  plan.stages = std::min({wanted, FewRowsPlan::kMostStages, (room - reserved) / stage_bytes});
  plan.steps_in_flight = lesser(plan.steps_in_flight, plan.stages);
  const int most_tiles = (room - plan.stages * stage_bytes) / tile_bytes;

  plan.blocks = lesser(tiles, ceil_div(tiles, most_tiles * wave) * wave);
  plan.tiles = tiles / plan.blocks;
  plan.longer_blocks = tiles % plan.blocks;
  plan.shared_bytes = FewRowsPlan::kFixedBytes + plan.stages * stage_bytes +
                      ceil_div<int64_t>(tiles, plan.blocks) * tile_bytes;
  return plan;
}

}  // namespace

FewRowsPlan plan_few_rows(const Product& product, const Gpu& gpu) {
  const Weight& weight = product.weight;
  return plan_blocks(
      product, gpu,
      splits_for(tiles_of(weight), spans_of(weight), plan_passes(product).passes, gpu));
}

PairPlan plan_pair(const ProductPair& pair, const Gpu& gpu) {
  const Weight& first = pair.first.weight;
  const Weight& second = pair.second.weight;
  const int splits = splits_for(tiles_of(first) + tiles_of(second), spans_of(first), 1, gpu);
  // The second product gets the fewest multiprocessors with which the slower one is quickest. Its
  // blocks start last and have the least time to prefetch, so their bytes count for half as much
  // again.
  const auto slower = [&](int count) {
    return greater(load_of(first, gpu.multiprocessors - count, splits),
                   load_of(second, count, splits) * 3 / 2);
  };
  int best = splits;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int count = splits; count + splits <= gpu.multiprocessors; count += splits) {
    const int64_t load = slower(count);
    if (load < least) best = count;
    least = lesser(least, load);
  }
  const auto with = [&](int count) { return Gpu{count, gpu.shared_bytes, gpu.hopper}; };
  return {plan_blocks(pair.first, with(gpu.multiprocessors - best), splits),
          plan_blocks(pair.second, with(best), splits)};
}

}  // namespace opkiln::kernels::gguf
