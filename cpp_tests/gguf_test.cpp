// The GGUF planners, each CPU tier, and the C++ API.

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <opkiln/build.h>
#include <opkiln/gguf.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/autograd.h>
#include <unistd.h>

#include <random>
#include <vector>

#include "kernels/core/cards.h"
#include "kernels/gguf/cpu/cpu_tier.h"
#include "kernels/gguf/plan/experts.h"
#include "kernels/gguf/plan/one_row.h"
#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/plan/route.h"

namespace opkiln::kernels::gguf {
namespace {

// The last two are a tiny card, and an H100 that runs code for sm_80.
constexpr Gpu kCards[] = {kH100,
                          kA100,
                          kRtx3090,
                          kRtx5090,
                          kB200,
                          {4, kPortableSharedBytes, 1e5},
                          {132, 227 * 1024, 3e6}};

GemmParams params_of(const Layout& layout, DType dtype, int64_t rows, int64_t outputs,
                     int64_t columns) {
  return {.weight = {layout.id, nullptr, outputs, columns,
                     columns / layout.block_values * layout.block_bytes},
          .dtype = dtype,
          .rows = rows};
}

void expect_sound(const GemvPlan& plan, const GemmParams& params, const Gpu& gpu) {
  ASSERT_LE(plan.shared_bytes, gpu.shared_bytes);
  ASSERT_GE(plan.stages, 2);
  ASSERT_GE(plan.stages, plan.steps_in_flight);
  ASSERT_GE(plan.x_rows_per_step, 1);
  if (plan.reads_early) {
    const int x_steps = ceil_div(min<int>(params.rows, 8 * plan.n8_tiles), plan.x_rows_per_step);
    ASSERT_LE(x_steps + min(plan.first_steps, plan.tiles + (plan.longer_blocks > 0)), plan.stages);
  }
  ASSERT_GE(plan.tiles, 1);
  ASSERT_GE(plan.warps(), 1);
  ASSERT_LE(plan.warps(), GemvPlan::max_warps(size_of(params.dtype), plan.n8_tiles, plan.uses_tma));
  ASSERT_LE(plan.threads(), GemvPlan::max_threads(size_of(params.dtype), plan.n8_tiles));
  ASSERT_EQ(int64_t{plan.tiles} * plan.blocks + plan.longer_blocks,
            ceil_div<int64_t>(params.weight.rows, 16));
  ASSERT_GE(plan.passes * plan.n8_tiles * 8, params.rows);
  ASSERT_TRUE(gpu.tma || !plan.uses_tma);
  ASSERT_LE(plan.splits, gpu.max_cluster_size);
  ASSERT_GE(plan.tiles_at_once, 1);
  ASSERT_GE(int64_t{plan.splits} * plan.split_columns, params.weight.columns);
  ASSERT_LT(int64_t{plan.splits - 1} * plan.split_columns, params.weight.columns);
}

void expect_sound(const GemmPlan& plan, const GemmParams& params, const Gpu& gpu) {
  ASSERT_TRUE(!plan.is_clustered ||
              (plan.splits > 1 && plan.splits <= gpu.max_cluster_size &&
               plan.blocks == plan.weight_tiles * plan.x_tiles * plan.splits));
  ASSERT_LE(split_k_bytes(params, plan), 32 << 20);
  ASSERT_GE(int64_t{plan.splits} * plan.k_tiles_per_split * kTileK, params.weight.columns);
  ASSERT_LT(int64_t{plan.splits - 1} * plan.k_tiles_per_split * kTileK, params.weight.columns);
  ASSERT_GE(plan.x_tiles * plan.x_rows, params.rows);
  ASSERT_LE(plan.blocks, plan.weight_tiles * plan.x_tiles * plan.splits);
}

TEST(GgufPlan, EveryPlanCoversItsProductAndFitsItsCard) {
  std::mt19937_64 random(0);
  const auto up_to_power = [&](int bits) {
    return 1 + static_cast<int64_t>(random() % (uint64_t{2} << random() % bits));
  };
  for (int trial = 0; trial < 400000; ++trial) {
    const Layout& layout = layouts()[random() % layouts().size()];
    const Gpu& gpu = kCards[random() % std::size(kCards)];
    GemmParams params = params_of(layout, static_cast<DType>(random() % 4), up_to_power(12),
                                  up_to_power(22), up_to_power(10) * max(layout.block_values, 8));
    params.has_constant_weight = trial % 2 == 0;
    const Route route = cuda_route(params, gpu);
    ASSERT_TRUE(params.dtype != DType::kFloat64 || route == Route::kDense);
    if (route == Route::kGemv) expect_sound(plan_gemv(params, gpu), params, gpu);
    if (route == Route::kGemm) expect_sound(plan_gemm(params, gpu), params, gpu);
    ASSERT_FALSE(HasFatalFailure()) << layout.name << ", " << params.rows << " x "
                                    << params.weight.rows << " x " << params.weight.columns;
  }
}

void expect_sound(const OneRowPlan& plan, const Gpu& gpu) {
  ASSERT_LE(plan.shared_bytes, gpu.shared_bytes);
  ASSERT_LE(plan.warps, OneRowPlan::kMaxWarps);
  ASSERT_LE(plan.warp_phases, OneRowPlan::kMaxPhases);
  for (const OneRowPart& part : std::span(plan.parts, plan.part_count)) {
    ASSERT_EQ(part.block_pairs * part.blocks + part.longer_blocks, part.pairs);
    ASSERT_GE(part.tiles * OneRowPlan::kTilePairs, ceil_div<int>(part.pairs, part.blocks));
    ASSERT_LE(part.tiles, OneRowPlan::kMaxTiles);
    ASSERT_EQ(part.tiles % part.tile_step, 0);
    ASSERT_EQ(part.phases, ceil_div<int>(plan.k_tiles, part.splits));
    ASSERT_LE(part.warp_groups * part.splits, plan.warps);
    ASSERT_LE(part.warp_groups * part.stages, OneRowPlan::kMaxStages);
    ASSERT_TRUE(part.stages > 1 ||
                (part.stages == 1 && part.tiles == part.tile_step && part.phases == 1));
    ASSERT_GE(part.stage_offset,
              OneRowPlan::kBarrierBytes + part.tiles * OneRowPlan::kTileSumBytes);
    ASSERT_LE(part.stage_offset + part.warp_groups * part.stages * part.stage_bytes,
              plan.table_offset);
    ASSERT_TRUE(gpu.tma || !part.uses_tma);
  }
}

TEST(GgufPlan, EveryPlanForOneRowCoversItsPartsAndFitsItsCard) {
  std::mt19937_64 random(0);
  int taken = 0;
  for (int trial = 0; trial < 50000; ++trial) {
    const Gpu& gpu = kCards[random() % std::size(kCards)];
    const int64_t columns = kTileK * (1 + random() % (2 << random() % 7));
    std::vector<GemmParams> parts(1 + random() % 4);
    for (GemmParams& part : parts) {
      part = params_of(layouts()[random() % layouts().size()], DType::kBFloat16, 1,
                       16 * (1 + random() % (2 << random() % 10)), columns);
      part.has_constant_weight = trial % 2 == 0;
    }
    parts[0].is_gated = parts.size() == 1 && trial % 3 == 0;
    const OneRowPlan plan = plan_one_row(parts, gpu);
    if (plan.blocks == 0) continue;
    ++taken;
    ASSERT_NO_FATAL_FAILURE(expect_sound(plan, gpu)) << trial;
  }
  EXPECT_GT(taken, 5000);
}

void expect_sound(const GroupedGemvPlan& plan, const ExpertParams& params, const Gpu& gpu) {
  ASSERT_LE(plan.shared_bytes, gpu.shared_bytes);
  ASSERT_LE(plan.consumers(), GroupedGemvPlan::max_consumers(params.groups.sizes.rows[0]));
  ASSERT_LE(plan.splits, plan.phase_k_tiles);
  ASSERT_TRUE(gpu.tma || !plan.uses_tma);
  std::vector<int> takers(params.rows);
  for (int i = 0; i < plan.row_steps * plan.warp_groups * 16; ++i) {
    const int row =
        plan.row_of(i / 16 / plan.warp_groups, i % 8, i % 16 >= 8) + i / 16 % plan.warp_groups;
    if (row < params.rows) ++takers[row];
  }
  ASSERT_EQ(takers, std::vector(params.rows, params.is_gated ? 2 : 1));
}

TEST(GgufPlan, EveryPlanForExpertsTakesEachRowOnceAndFitsItsCard) {
  for (const Gpu& gpu : kCards) {
    for (const Layout& layout : layouts()) {
      for (const int columns : {256, 704, 768, 2048, 2880, 7168, 14336}) {
        for (int form = 0; form < 8 && columns % layout.block_values == 0; ++form) {
          SCOPED_TRACE(testing::Message() << layout.name << ' ' << columns << ' ' << form);
          ExpertParams params{
              .experts = 64,
              .rows = form % 2 == 0 ? 704 : 400,
              .columns = columns,
              .routed = {.type = layout.id,
                         .row_stride = int64_t{columns} / layout.block_values * layout.block_bytes},
              .is_gated = form / 2 % 2 == 0,
              .pairs = form < 4 ? 8 : 700,
              .choice = {.top_k = form < 4 ? 8 : 1}};
          params.groups.sizes = group_sizes(ExpertRoute::kGemv, params.pairs, params.experts, gpu);
          const GroupedGemvPlan grouped = plan_grouped_gemv(params, gpu);
          ASSERT_GE(grouped.stages, 2);
          ASSERT_NO_FATAL_FAILURE(expect_sound(grouped, params, gpu));
          const OneRowPlan one = plan_one_row(params, gpu);
          ASSERT_TRUE(one.blocks > 0 || !layout.is_quantized() || columns > 7168);
          if (one.blocks == 0) continue;
          ASSERT_NO_FATAL_FAILURE(expect_sound(one, gpu));
        }
      }
    }
  }
}

TEST(GgufPlan, AnyMixOfTypesSharesOneLaunch) {
  std::mt19937_64 random(0);
  for (int trial = 0; trial < 50000; ++trial) {
    const Gpu& gpu = kCards[random() % std::size(kCards)];
    const int64_t rows = 1 + random() % 16;
    const int64_t columns = kTileK * (1 + random() % 40);
    std::vector<GemmParams> parts(2 + random() % 3);
    for (GemmParams& part : parts) {
      part = params_of(layouts()[random() % layouts().size()], DType::kBFloat16, rows,
                       1 + random() % (32 << random() % 10), columns);
    }
    if (!shares_launch({parts}, gpu)) {
      ASSERT_TRUE(rows > 6 || gpu.sms < 8);
      continue;
    }
    const MultiGemvPlan plans = plan_multi_gemv({parts}, gpu);
    int blocks = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      expect_sound(plans[i], parts[i], gpu);
      ASSERT_EQ(plans[i].splits, plans[0].splits);
      blocks += plans[i].blocks * plans[i].splits;
    }
    ASSERT_FALSE(HasFatalFailure());
    ASSERT_TRUE(blocks <= gpu.sms || rows > 2 || !holds_wide_phases(gpu));
  }
}

TEST(GgufPlan, PackedBytesGoStraightToTensorCoresFor64Rows) {
  for (const Gpu& gpu : kCards) {
    for (const Layout& layout : layouts()) {
      for (int rows = 1; rows <= 64; ++rows) {
        EXPECT_EQ(
            cuda_route(params_of(layout, DType::kBFloat16, rows, 4096, 4096), gpu) == Route::kDense,
            layout.dtype == DType::kBFloat16);
        EXPECT_EQ(cuda_route(params_of(layout, DType::kFloat32, rows, 4096, 4096), gpu),
                  layout.is_quantized() ? Route::kGemv : Route::kDense);
      }
    }
  }
}

TEST(GgufPlan, SlowMemoryKeepsTheWeightPackedForMoreRows) {
  const Gpu portable{kH100.sms, kPortableSharedBytes, kH100.bytes_per_microsecond};
  for (const auto& [gpu, most] : {std::pair{portable, 128}, {kRtx3090, 256}, {kB200, 128}}) {
    GemmParams params = params_of(layout_of(12), DType::kBFloat16, most, 14336, 4096);
    EXPECT_EQ(cuda_route(params, gpu), Route::kGemm);
    ++params.rows;
    EXPECT_EQ(cuda_route(params, gpu), Route::kDense);
  }
}

TEST(GgufPlan, AFullCardTakesThePortableTileThatJustHoldsX) {
  for (const int rows : {32, 48, 64, 96, 128}) {
    const GemmParams params = params_of(layout_of(12), DType::kBFloat16, rows, 10000, kTileK);
    EXPECT_EQ(plan_gemm(params, kRtx3090).x_rows, rows);
  }
}

TEST(GgufPlan, TmaCopiesNeverPassTheWeightsEnd) {
  const Layout& q6_k = layout_of(14);
  EXPECT_TRUE(plan_gemv(params_of(q6_k, DType::kFloat16, 1, 8, 7 * kTileK), kH100).uses_tma);
  EXPECT_FALSE(plan_gemv(params_of(q6_k, DType::kFloat16, 1, 9, 7 * kTileK), kH100).uses_tma);
}

// A copy after which no byte can be read.
at::Tensor before_a_guard_page(const at::Tensor& bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t size = round_up(bytes.numel(), page);
  auto* start = static_cast<uint8_t*>(
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  EXPECT_EQ(mprotect(start + size, page, PROT_NONE), 0);
  const auto release = [=](void*) { munmap(start, size + page); };
  return at::from_blob(start + size - bytes.numel(), bytes.sizes(), release, at::kByte)
      .copy_(bytes);
}

// Python checks the best tier against the gguf package.
TEST(GgufTiers, AllThatThisMachineHasAgreeAndStayWithinTheWeight) {
  constexpr int64_t kRows = 67;
  constexpr int64_t kColumns = 1280;
  for (const Layout& layout : layouts()) {
    const int64_t stride = kColumns / layout.block_values * layout.block_bytes;
    // Clearing one bit of each byte keeps every float field finite.
    const at::Tensor data =
        before_a_guard_page(at::randint(256, {kRows, stride}, at::kByte).bitwise_and(0xbf));
    const Weight weight{layout.id, data.const_data_ptr<uint8_t>(), kRows, kColumns, stride};
    const at::Tensor expected = opkiln::gguf_dequantize(data, layout.id, at::kFloat);
    for (int tier = 0; tier <= static_cast<int>(cpu::best_tier()); ++tier) {
      cpu::dispatch_tier(static_cast<cpu::Tier>(tier), [&]<cpu::Tier kTier>() {
        for (const auto& [dtype, scalar] : {std::pair{DType::kFloat32, at::kFloat},
                                            {DType::kFloat16, at::kHalf},
                                            {DType::kBFloat16, at::kBFloat16}}) {
          const at::Tensor out = at::empty({kRows, kColumns}, scalar);
          run_range<kTier>(DequantizeParams{weight, {}, kRows, dtype, out.mutable_data_ptr()}, 0,
                           kRows * ceil_div(kColumns, kCpuStretch));
          EXPECT_TRUE(out.equal(expected.to(scalar))) << layout.name << ", tier " << tier;
        }
        for (const int64_t rows : {1, 3, 6, 11, 41, 128}) {
          const at::Tensor x = at::randn({rows, kColumns});
          const at::Tensor out = at::empty({rows, kRows});
          run_range<kTier>(GemmParams{.weight = weight,
                                      .dtype = DType::kFloat32,
                                      .x = x.const_data_ptr(),
                                      .rows = rows,
                                      .x_stride = kColumns,
                                      .out = out.mutable_data_ptr(),
                                      .out_stride = kRows},
                           0, kRows);
          const at::Tensor error = (out - x.to(at::kDouble).mm(expected.to(at::kDouble).t())).abs();
          EXPECT_TRUE(error.le(1e-6 * x.abs().mm(expected.abs().t())).all().item<bool>())
              << layout.name << ", tier " << tier;
        }
      });
    }
  }
}

// Small whole numbers make every order of summing exact.
void expect_no_change_from_constant_weights(int64_t outputs, int64_t columns) {
  constexpr int64_t kQ8_0 = 8;
  const at::Tensor codes = at::randint(-1, 2, {outputs, columns / 32, 32}, at::kChar);
  const at::Tensor scales = at::ones({outputs, columns / 32, 1}, at::kHalf);
  const at::Tensor data =
      at::cat({scales.view(at::kChar), codes}, 2).flatten(1).view(at::kByte).cuda();
  const at::Tensor all = at::randint(-1, 2, {40, columns}, at::kFloat);
  const at::Tensor expected = all.mm(codes.flatten(1).to(at::kFloat).t());
  for (const int rows : {1, 2, 7, 16, 40}) {
    const at::Tensor x = all.slice(0, 0, rows).to(at::kHalf).cuda();
    const at::Tensor gated = opkiln::gguf_gated_linear(x, data, kQ8_0).cpu();
    const ConstantWeightsGuard constant;
    EXPECT_TRUE(
        opkiln::gguf_linear(x, data, kQ8_0).cpu().to(at::kFloat).equal(expected.slice(0, 0, rows)));
    EXPECT_TRUE(at::allclose(opkiln::gguf_gated_linear(x, data, kQ8_0).cpu(), gated, 2e-3, 1e-4));
  }
}

TEST(GgufCuda, SmallConstantWeightsChangeNoResult) {
  if (!has_cuda() || !at::hasCUDA()) GTEST_SKIP() << "needs a GPU";
  for (const auto& [outputs, columns] : {std::pair{64, 256}, {4400, 768}, {32, 8192}})
    expect_no_change_from_constant_weights(outputs, columns);
}

TEST(GgufCuda, LargeConstantWeightsChangeNoResult) {
  if (!has_cuda() || !at::hasCUDA()) GTEST_SKIP() << "needs a GPU";
  for (const auto& [outputs, columns] : {std::pair{28672, 4096}, {4096, 14336}})
    expect_no_change_from_constant_weights(outputs, columns);
}

TEST(GgufApi, LinearHasGradientsForInputAndBias) {
  constexpr int64_t kQ8_0 = 8;
  at::Tensor data = at::ones({3, 34}, at::kByte);
  data.slice(1, 0, 2).copy_(at::full({1}, 0.5, at::kHalf).view(at::kByte));
  const at::Tensor x = at::ones({2, 32}).requires_grad_();
  const at::Tensor bias = at::ones({3}).requires_grad_();
  const at::Tensor y = opkiln::gguf_linear(x, data, kQ8_0, bias);
  EXPECT_TRUE(y.equal(at::full({2, 3}, 17.0f)));
  const auto gradients = torch::autograd::grad({y.sum()}, {x, bias});
  EXPECT_TRUE(gradients[0].equal(at::full({2, 32}, 1.5f)));
  EXPECT_TRUE(gradients[1].equal(at::full({3}, 2.0f)));
}

}  // namespace
}  // namespace opkiln::kernels::gguf
