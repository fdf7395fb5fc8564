// One warp's product of a K tile of 16 weight rows with one or two n8 tiles of rows of x, for the
// GEMV.
//
// The tensor cores get the quants, which are small integers and so exact in 16 bits: no quantized
// weight is rounded. Each group has a product of its own, and its scale applies to the float32
// result. The mins make one more small product, with the sums of x over each group. float32
// activations go in as three bfloat16 pieces that add up to them.
#pragma once

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

template <class Format, class T, int kXRows, Share kShare = kBestShare<Format>>
class WarpMma {
 public:
  static constexpr int kN8Tiles = kXRows / 8;
  using Row = GemvRow<Format, kShare>;
  // The results are too small by this factor.
  static constexpr float kUnit = QuantOperand<Format, T>::kUnit;

  __device__ static int x_row(int n8) { return 8 * n8 + threadIdx.x % cuda::kWarpSize / 4; }
  static constexpr int kColumnsPerRow = 1;
  __device__ static int column_of(int row, int /*part*/) { return row; }

  static constexpr int kOwnK16 = kTileK / kK16;
  __device__ static int first_own_k16() { return 0; }
  // Of 16-bit x.
  __device__ auto& x(int n8) { return x_[n8][0]; }

  // Takes the K tile of this lane's row of x. A lane with no such row leaves it out: what it holds
  // reaches only that row's results.
  __device__ __forceinline__ void load(int n8, const uint8_t* k_tile) {
#pragma unroll
    for (int k16 = 0; k16 < kK16Count; ++k16) {
      if constexpr (kIsWide) {
        const auto [first, second] = XShare<kShare, uint2>::load(k_tile, k16);
        x_[n8][0][k16] = first;
        x_[n8][1][k16] = second;
      } else {
        x_[n8][0][k16] = load_16_bit_share<kShare>(k_tile, k16);
      }
    }
  }

  // Once, after the loads.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
      if constexpr (kIsWide) {
#pragma unroll
        for (int k16 = 0; k16 < kK16Count; ++k16) split(x_[n8], k16);
      }
      if constexpr (Quants::kHasMins) sum_groups(n8);
      if constexpr (Quants::kScalesX) x_scales_[n8].apply(x_[n8][0]);
    }
  }

  // `upper` and `lower` read the K tile in rows g and g + 8. `results` are laid out as mma's.
  __device__ __forceinline__ void multiply(Row upper, Row lower,
                                           float (&results)[kN8Tiles][4]) const {
    const QuadScales<Format, kTileK> scale_min[2] = {{upper, Quants::kBias},
                                                     {lower, Quants::kBias}};
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) {
#pragma unroll
      for (float& result : results[n8]) result = 0;
      if constexpr (Quants::kHasMins)
        add_mins(scale_min[0].own, scale_min[1].own, x_sums_[n8], results[n8]);
    }
#pragma unroll
    for (int group = 0; group < kTileK / Format::kGroup; ++group) {
      float d[kN8Tiles][4] = {};
#pragma unroll
      for (int k16 = group * kK16PerGroup; k16 < (group + 1) * kK16PerGroup; ++k16) {
        uint32_t a[4];
        Quants::unpack(upper, lower, k16, a);
#pragma unroll
        for (int n8 = 0; n8 < kN8Tiles; ++n8) {
#pragma unroll
          for (const auto& piece : x_[n8]) ptx::mma<Narrow>(d[n8], a, piece[k16].x, piece[k16].y);
        }
      }
      const float scales[2] = {scale_min[0].scale(group), scale_min[1].scale(group)};
#pragma unroll
      for (int i = 0; i < 4 * kN8Tiles; ++i)
        results[i / 4][i % 4] = fmaf(scales[i / 2 % 2], d[i / 4][i % 4], results[i / 4][i % 4]);
    }
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles && Quants::kScalesX; ++n8) x_scales_[n8].undo(results[n8]);
  }

 private:
  using Quants = QuantOperand<Format, T>;
  static constexpr bool kIsWide = sizeof(T) == 4;
  using Narrow = std::conditional_t<kIsWide, __nv_bfloat16, T>;
  static constexpr int kPieces = kIsWide ? 3 : 1;
  static constexpr int kK16Count = kTileK / kK16;
  static constexpr int kK16PerGroup = Format::kGroup / kK16;
  static constexpr int kOwn = QuadScales<Format, kTileK>::kOwn;

  // A float as the sum of two that have the 11 bits of TF32.
  struct Halves {
    float high;
    float low;

    Halves() = default;
    __device__ explicit Halves(float value)
        : high(math::float_of((math::bits_of(value) + (kIsWide ? 0x1000 : 0)) & 0xffffe000)),
          low(value - high) {}
  };

  // From four floats to their pieces, the smallest first. Pieces are cut off, since rounding could
  // make one infinite.
  __device__ static void split(uint2 (&pieces)[3][kK16Count], int k16) {
    uint32_t rest[4] = {pieces[0][k16].x, pieces[0][k16].y, pieces[1][k16].x, pieces[1][k16].y};
#pragma unroll
    for (int piece = 2; piece >= 0; --piece) {
      pieces[piece][k16] = {__byte_perm(rest[0], rest[1], 0x7632),
                            __byte_perm(rest[2], rest[3], 0x7632)};
#pragma unroll
      for (uint32_t& bits : rest)
        bits = math::bits_of(math::float_of(bits) - math::float_of(bits & 0xffff0000));
    }
  }

  // Here x is the A operand, and the B operand has ones in the column where a group's owner gets
  // its sum. Two k16s go in at once, the second as rows 8 to 15.
  __device__ __forceinline__ void sum_groups(int n8) {
    const uint32_t ones = cuda::pack_half2<Narrow>(1, 1);
    const int column = threadIdx.x % cuda::kWarpSize / 4;
    float d[4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int k16 = owner * 4 + half * 2;
          const uint2 first = x_[n8][piece][k16];
          const uint2 second = x_[n8][piece][k16 + 1];
          const uint32_t b = column == owner * 2 + half ? ones : 0;
          ptx::mma<Narrow>(d, {first.x, second.x, first.y, second.y}, b, b);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      x_sums_[n8][i] = Halves((kOwn == 2 ? d[i] + d[i + 2] : d[i / 2 + i % 2 * 2]) / kUnit);
    }
  }

  __device__ __forceinline__ static void add_mins(const ScaleMin (&upper)[kOwn],
                                                  const ScaleMin (&lower)[kOwn],
                                                  const Halves (&acc)[kOwn], float (&d)[4]) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const Halves a[4] = {Halves(upper[i].min), Halves(lower[i].min), Halves(upper[i + 1].min),
                           Halves(lower[i + 1].min)};
      const float high[4] = {a[0].high, a[1].high, a[2].high, a[3].high};
      ptx::mma_tf32(d, {a[0].low, a[1].low, a[2].low, a[3].low}, acc[i].high, acc[i + 1].high);
      ptx::mma_tf32(d, high, acc[i].low, acc[i + 1].low);
      ptx::mma_tf32(d, high, acc[i].high, acc[i + 1].high);
    }
  }

  uint2 x_[kN8Tiles][kPieces][kK16Count] = {};
  Halves x_sums_[kN8Tiles][kOwn];
  XScale x_scales_[kN8Tiles];
};

}  // namespace opkiln::kernels::gguf
