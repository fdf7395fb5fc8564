// RMS norm. A row goes to some lanes of a warp, or to a block. A thread keeps its last 16 bytes in
// registers, so a row of up to 8 KB is read once. What is beyond is read again.
//
// In a decode step this kernel's time is all latency, so its code is short, and its weight comes to
// L2 while the previous kernel ends. Later it would wait behind the next GEMV's prefetch.

#include <bit>

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/norm/rms_norm.h"
#include "kernels/norm/weight.cuh"

namespace opkiln::kernels::norm {
namespace {

using cuda::kWarpSize;

constexpr int kMaxThreads = 512;

template <class S>
struct Layout {
  int row_threads_log2;  // of the threads for a row: up to 32, or the whole block
  S inverse_width;
  S epsilon;
};

template <int kCount, class S>
__device__ __forceinline__ void sum_over_row(S (&sums)[kCount], int row_threads) {
  __shared__ S of_warps[kCount][kWarpSize];
  const auto add_over_lanes = [&] {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (S& sum : sums) {
        const S other = __shfl_xor_sync(cuda::kAllLanes, sum, distance);
        sum += distance < row_threads ? other : 0;
      }
    }
  };
  add_over_lanes();
  if (row_threads <= kWarpSize) return;
  const int lane = threadIdx.x % kWarpSize;
  for (int i = 0; i < kCount && lane == 0; ++i) of_warps[i][threadIdx.x / kWarpSize] = sums[i];
  __syncthreads();
  for (int i = 0; i < kCount; ++i) sums[i] = lane < row_threads / kWarpSize ? of_warps[i][lane] : 0;
  add_over_lanes();
}

template <class T, class Weight, RmsMode kMode, int kLanes>
__global__ void __launch_bounds__(kMaxThreads, kMode >= RmsMode::kAdd || sizeof(T) == 8 ? 2 : 3)
    rms_norm(const __grid_constant__ RmsParams p, const Layout<Compute<T>> layout) {
  using S = Compute<T>;
  using Values = cuda::Lanes<T, kLanes>;
  constexpr bool kIsBackward = kMode == RmsMode::kBackward;
  cuda::pdl_trigger();
  const int row_threads = 1 << layout.row_threads_log2;
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> layout.row_threads_log2;
  const int64_t end = row < p.rows ? p.width : 0;
  const T* x = p.x.at<T>(row);
  const T* other = p.other.at<T>(row);
  const auto* weight = static_cast<const Weight*>(p.weight);
  int64_t at = (threadIdx.x & (row_threads - 1)) * kLanes;
  if (weight != nullptr && row == 0 && at < end) ptx::prefetch_l2(weight + at);
  if (kMode == RmsMode::kAdd && p.factor != nullptr && row + at == 0) ptx::prefetch_l2(p.factor);

  S inputs[kLanes], weighted[kLanes];
  Values second;
  const auto fetch = [&] {
    const Values first = Values::load(x + at);
    second = kMode == RmsMode::kPlain ? first : Values::load(other + at);
#pragma unroll
    for (S& value : weighted) value = 1;
    if (weight != nullptr) {
      const auto weights = cuda::Lanes<Weight, kLanes>::load(weight + at);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) weighted[i] = weights[i];
    }
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      inputs[i] = kMode == RmsMode::kResidual ? S(T(first[i] + second[i])) : first[i];
      weighted[i] *= kIsBackward ? second[i] : inputs[i];
    }
  };

  cuda::pdl_wait();
  const S factor = kMode == RmsMode::kAdd && p.factor != nullptr ? *p.factor : 1;
  S sums[kIsBackward ? 2 : 1] = {};
#pragma unroll 1
  for (; at < end; at += row_threads * kLanes) {
    fetch();
    S own[2] = {};
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      own[0] += inputs[i] * inputs[i], own[1] += inputs[i] * weighted[i];
    sums[0] += own[0];
    if constexpr (kIsBackward) sums[1] += own[1];
    if (kMode == RmsMode::kResidual) Values::store(static_cast<T*>(p.sum) + row * end + at, inputs);
  }
  sum_over_row(sums, row_threads);

  const RmsFactors<S> factors(sums[0], sums[kIsBackward], layout.inverse_width, layout.epsilon);
  at -= row_threads * kLanes;
#pragma unroll 1
  while (at >= 0) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      weighted[i] *= factors.scale;
      if (kIsBackward) weighted[i] += inputs[i] * factors.slope;
      if (kMode == RmsMode::kAdd) weighted[i] = (weighted[i] + second[i]) * factor;
    }
    Values::store(static_cast<T*>(p.out) + row * end + at, weighted);
    if ((at -= row_threads * kLanes) >= 0) fetch();
  }
}

// A block has a row, all of it in registers.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    add_two_branches(const __grid_constant__ TwoBranchParams p) {
  constexpr int kLanes = cuda::Pack<T>::kSize;
  static_assert(kMaxThreads * kLanes == TwoBranchParams::kMaxWidth);
  using Values = cuda::Lanes<T, kLanes>;
  cuda::pdl_trigger();
  const bool exists = threadIdx.x * kLanes < p.width;
  const int column = exists ? threadIdx.x * kLanes : 0;
  const int64_t at = int64_t{blockIdx.x} * p.width + column;
  if (blockIdx.x == 0) {
#pragma unroll
    for (const NormWeight& weight : p.weights)
      ptx::prefetch_l2(static_cast<const char*>(weight.data) +
                       column * (weight.is_float32 ? 4 : 2));
    if (p.factor != nullptr && threadIdx.x == 0) ptx::prefetch_l2(p.factor);
  }
  cuda::pdl_wait();
  const Values first = Values::load(static_cast<const T*>(p.branches[0]) + at);
  const Values second = Values::load(static_cast<const T*>(p.branches[1]) + at);
  const Values residual = Values::load(static_cast<const T*>(p.residual) + at);
  const float factor = p.factor == nullptr ? 1 : *p.factor;
  float weights[3][kLanes];
#pragma unroll
  for (int i = 0; i < 3; ++i) load_norm<T>(p.weights[i], column, weights[i]);

  const float inverse_width = 1.f / p.width;
  const auto scale_of = [&](float sum) { return rsqrtf(sum * inverse_width + p.epsilon); };
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < kLanes && exists; ++i)
    squares[0] += first[i] * first[i], squares[1] += second[i] * second[i];
  sum_over_row(squares, blockDim.x);
  const float scales[] = {scale_of(squares[0]), scale_of(squares[1])};
  float values[kLanes];
  float total[1] = {};
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    values[i] = first[i] * weights[0][i] * scales[0] + second[i] * weights[1][i] * scales[1];
    total[0] += exists ? values[i] * values[i] : 0;
  }
  sum_over_row(total, blockDim.x);
  const float scale = scale_of(total[0]);
#pragma unroll
  for (int i = 0; i < kLanes; ++i)
    values[i] = (values[i] * weights[2][i] * scale + residual[i]) * factor;
  if (exists) Values::store(static_cast<T*>(p.out) + at, values);
}

}  // namespace

void run_cuda(const TwoBranchParams& params, Stream stream) {
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    cuda::launch(add_two_branches<T>,
                 {.action = "rms_norm_add",
                  .stream = stream,
                  .blocks = params.rows,
                  .threads = round_up(params.width / cuda::Pack<T>::kSize, kWarpSize),
                  .pdl = current_gpu().pdl},
                 params);
  });
}

void run_cuda(const RmsParams& params, Stream stream) {
  dispatch_rms<cuda::Floats>(params, [&]<class T, class Weight, RmsMode kMode>() {
    using S = Compute<T>;
    constexpr int kPack = cuda::Pack<T>::kSize;
    const auto has_packs = [&](const Rows& rows) {
      return cuda::is_pack_aligned(rows.data) &&
             (rows.outer_stride | rows.inner_stride | params.width) % kPack == 0;
    };
    const int lanes = has_packs(params.x) && has_packs(params.other) ? kPack : 1;
    const int row_threads =
        min<uint64_t>(std::bit_ceil<uint64_t>(ceil_div<int64_t>(params.width, lanes)), kMaxThreads);
    const int threads = row_threads > kWarpSize ? row_threads : 4 * kWarpSize;
    cuda::launch(lanes == 1 ? rms_norm<T, Weight, kMode, 1> : rms_norm<T, Weight, kMode, kPack>,
                 {.action = "RMS norm",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(params.rows, threads / row_threads),
                  .threads = threads,
                  .pdl = current_gpu().pdl},
                 params,
                 Layout<S>{std::countr_zero(unsigned(row_threads)), S(1.0 / params.width),
                           S(params.epsilon)});
  });
}

}  // namespace opkiln::kernels::norm
