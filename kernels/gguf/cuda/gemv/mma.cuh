// One warp's product of a span of 16 weight rows with one or two octets of rows of x, for
// mainloop.cuh.
//
// The tensor cores get the codes, which are small integers and so exact in 16 bits: no weight is
// ever rounded. Each group has a product of its own, and its scale applies to the float32 result.
// The offsets make one more small product, with the sums of x over each group. float32 activations
// go in as three bfloat16 pieces that add up to them.
#pragma once

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemv/a_operand.cuh"
#include "kernels/gguf/plan/plan.h"
#include "kernels/gguf/cuda/scales.cuh"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {

template <class Format, class T, int kXRows>
class SpanProduct {
 public:
  static constexpr int kOctets = kXRows / 8;
  using Row = Reader<Format, Share::kAdjacent>;
  // The results are too small by this factor.
  static constexpr float kUnit = CodePairs<Format, T>::kUnit;

  __device__ static int x_row(int octet) { return 8 * octet + threadIdx.x % cuda::kWarpSize / 4; }
  static constexpr int kColumnsPerRow = 1;
  __device__ static int column_of(int row, int /*part*/) { return row; }

  static constexpr int kOwnRuns = kSpan / kRun;
  __device__ static int first_own_run() { return 0; }
  // Of 16-bit x.
  __device__ auto& x(int octet) { return x_[octet][0]; }

  // Takes the span of this lane's row of x. A lane with no such row leaves it out: what it holds
  // reaches only that row's results.
  __device__ __forceinline__ void load(int octet, const uint8_t* span) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Four four = reinterpret_cast<const Four*>(span)[4 * run + threadIdx.x % 4];
      x_[octet][0][run] = {four.x, four.y};
      if constexpr (kIsWide) x_[octet][1][run] = {four.z, four.w};
    }
  }

  // Once, after the loads.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if constexpr (kIsWide) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) split(x_[octet], run);
      }
      if constexpr (Codes::kHasOffsets) sum_groups(octet);
    }
  }

  // `upper` and `lower` read the span in rows g and g + 8. `results` are laid out as mma's.
  __device__ __forceinline__ void multiply(Row upper, Row lower,
                                           float (&results)[kOctets][4]) const {
    const SharedFactors<Format, kSpan> factors[2] = {{upper, Codes::kBias}, {lower, Codes::kBias}};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (float& result : results[octet]) result = 0;
      if constexpr (Codes::kHasOffsets)
        add_offsets(factors[0].own, factors[1].own, x_sums_[octet], results[octet]);
    }
#pragma unroll
    for (int group = 0; group < kSpan / Format::kGroup; ++group) {
      float d[kOctets][4] = {};
#pragma unroll
      for (int run = group * kGroupRuns; run < (group + 1) * kGroupRuns; ++run) {
        uint32_t a[4];
        Codes::unpack(upper, lower, run, a);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
          for (const auto& piece : x_[octet])
            ptx::mma<Narrow>(d[octet], a, piece[run].x, piece[run].y);
        }
      }
      const float scales[2] = {factors[0].scale(group), factors[1].scale(group)};
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i)
        results[i / 4][i % 4] = fmaf(scales[i / 2 % 2], d[i / 4][i % 4], results[i / 4][i % 4]);
    }
  }

 private:
  using Codes = CodePairs<Format, T>;
  static constexpr bool kIsWide = sizeof(T) == 4;
  using Narrow = std::conditional_t<kIsWide, __nv_bfloat16, T>;
  using Four = std::conditional_t<kIsWide, uint4, uint2>;
  static constexpr int kPieces = kIsWide ? 3 : 1;
  static constexpr int kRuns = kSpan / kRun;
  static constexpr int kGroupRuns = Format::kGroup / kRun;
  static constexpr int kOwn = SharedFactors<Format, kSpan>::kOwn;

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
  __device__ static void split(uint2 (&pieces)[3][kRuns], int run) {
    uint32_t rest[4] = {pieces[0][run].x, pieces[0][run].y, pieces[1][run].x, pieces[1][run].y};
#pragma unroll
    for (int piece = 2; piece >= 0; --piece) {
      pieces[piece][run] = {__byte_perm(rest[0], rest[1], 0x7632),
                            __byte_perm(rest[2], rest[3], 0x7632)};
#pragma unroll
      for (uint32_t& bits : rest)
        bits = math::bits_of(math::float_of(bits) - math::float_of(bits & 0xffff0000));
    }
  }

  // Here x is the left factor, and the right one has ones in the column where a group's owner gets
  // its sum. Two runs go in at once, the second as rows 8 to 15.
  __device__ __forceinline__ void sum_groups(int octet) {
    const uint32_t ones = cuda::narrow_pair<Narrow>(1, 1);
    const int column = threadIdx.x % cuda::kWarpSize / 4;
    float d[4] = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int run = owner * 4 + half * 2;
          const uint2 first = x_[octet][piece][run];
          const uint2 second = x_[octet][piece][run + 1];
          const uint32_t b = column == owner * 2 + half ? ones : 0;
          ptx::mma<Narrow>(d, {first.x, second.x, first.y, second.y}, b, b);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      x_sums_[octet][i] = Halves((kOwn == 2 ? d[i] + d[i + 2] : d[i / 2 + i % 2 * 2]) / kUnit);
    }
  }

  __device__ __forceinline__ static void add_offsets(const Factors (&upper)[kOwn],
                                                     const Factors (&lower)[kOwn],
                                                     const Halves (&sums)[kOwn], float (&d)[4]) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const Halves a[4] = {Halves(upper[i].offset), Halves(lower[i].offset),
                           Halves(upper[i + 1].offset), Halves(lower[i + 1].offset)};
      const float high[4] = {a[0].high, a[1].high, a[2].high, a[3].high};
      ptx::mma_tf32(d, {a[0].low, a[1].low, a[2].low, a[3].low}, sums[i].high, sums[i + 1].high);
      ptx::mma_tf32(d, high, sums[i].low, sums[i + 1].low);
      ptx::mma_tf32(d, high, sums[i].high, sums[i + 1].high);
    }
  }

  uint2 x_[kOctets][kPieces][kRuns] = {};
  Halves x_sums_[kOctets][kOwn];
};

}  // namespace opkiln::kernels::gguf
