// RMS norm. A row goes to some lanes of a warp, or to a block. Each thread keeps its first groups
// of values in registers, so a row of up to 32 KB is read once. What is beyond is read again.
//
// In a decode step this kernel's time is all latency, so every load that it needs is started before
// the first sum, the weight's too.

#include <bit>

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::norm {
namespace {

using cuda::kWarpSize;

constexpr int kHeld = 2;
constexpr int kMostThreads = 1024;

template <class S>
struct Layout {
  int team;  // threads for a row: a power of two up to 32, or the whole block
  S inverse_width;
  S epsilon;
};

template <int kCount, class S>
__device__ __forceinline__ void add_over_team(S (&sums)[2], int team) {
  __shared__ S of_warps[kCount][kWarpSize];
  const auto add_over_lanes = [&](int lanes) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (distance < lanes) sums[i] += __shfl_xor_sync(cuda::kAllLanes, sums[i], distance);
      }
    }
  };
  add_over_lanes(team);
  if (team <= kWarpSize) return;
  const int lane = threadIdx.x % kWarpSize;
  for (int i = 0; i < kCount && lane == 0; ++i) of_warps[i][threadIdx.x / kWarpSize] = sums[i];
  __syncthreads();
  for (int i = 0; i < kCount; ++i) sums[i] = lane < team / kWarpSize ? of_warps[i][lane] : 0;
  add_over_lanes(team / kWarpSize);
  for (int i = 0; i < kCount; ++i) sums[i] = __shfl_sync(cuda::kAllLanes, sums[i], 0);
}

template <class T, class Weight, RmsMode kMode, int kLanes>
__global__ void __launch_bounds__(kMostThreads)
    rms_norm(const __grid_constant__ RmsParams p, const Layout<Compute<T>> layout) {
  using S = Compute<T>;
  using Values = cuda::Lanes<T, kLanes>;
  struct Group {
    Values x, other;
    cuda::Lanes<Weight, kLanes> weight;
  };
  constexpr bool kIsBackward = kMode == RmsMode::kBackward;
  cuda::release_next_kernel();
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / layout.team) + threadIdx.x / layout.team;
  const int64_t end = row < p.rows ? p.width : 0;
  const int first = threadIdx.x % layout.team * kLanes;
  const int step = layout.team * kLanes;
  const T* x = p.x.at<T>(row);
  const T* other = p.other.at<T>(row);
  const auto* weight = static_cast<const Weight*>(p.weight);

  const auto load = [&](Group& group, int64_t at) {
    group.x = Values::load(x + at);
    if (kMode != RmsMode::kPlain) group.other = Values::load(other + at);
    if (weight != nullptr) group.weight = group.weight.load(weight + at);
  };
  const auto input = [](const Group& group, int lane) {
    return kMode == RmsMode::kResidual ? S(T(group.x[lane] + group.other[lane])) : group.x[lane];
  };
  const auto weighted = [&](const Group& group, int lane) {
    const S value = kIsBackward ? group.other[lane] : input(group, lane);
    return weight == nullptr ? value : value * group.weight[lane];
  };
  Group held[kHeld];
  const auto each = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * step < end) body(held[i], first + i * step);
    }
#pragma unroll 1
    for (int64_t at = first + kHeld * step; at < end; at += step) {
      Group group;
      load(group, at);
      body(group, at);
    }
  };

  cuda::await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * step < end) load(held[i], first + i * step);
  }
  S sums[2] = {};
  each([&](const Group& group, int64_t at) {
    S values[kLanes], own[2] = {};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = input(group, lane);
      own[0] += values[lane] * values[lane];
      if (kIsBackward) own[1] += values[lane] * weighted(group, lane);
    }
    sums[0] += own[0];
    sums[1] += own[1];
    if (kMode == RmsMode::kResidual) Values::store(static_cast<T*>(p.sum) + row * end + at, values);
  });
  add_over_team<kIsBackward ? 2 : 1>(sums, layout.team);

  const RmsFactors<S> factors(sums[0], sums[1], layout.inverse_width, layout.epsilon);
  each([&](const Group& group, int64_t at) {
    S values[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = weighted(group, lane) * factors.scale;
      if (kIsBackward) values[lane] += group.x[lane] * factors.slope;
    }
    Values::store(static_cast<T*>(p.out) + row * end + at, values);
  });
}

}  // namespace

void run_cuda(const RmsParams& params, Stream stream) {
  dispatch_rms<cuda::Floats>(params, [&]<class T, class Weight, RmsMode kMode>() {
    using S = Compute<T>;
    constexpr int kPack = cuda::Pack<T>::kSize;
    const auto has_packs = [&](const Rows& rows) {
      return cuda::is_pack_aligned(rows.data) &&
             (rows.outer_stride | rows.inner_stride | params.width) % kPack == 0;
    };
    const int lanes = has_packs(params.x) && has_packs(params.other) ? kPack : 1;
    const int team = lesser<uint64_t>(
        std::bit_ceil<uint64_t>(ceil_div<int64_t>(params.width, kHeld * lanes)), kMostThreads);
    const int threads = team > kWarpSize ? team : 4 * kWarpSize;
    cuda::launch(lanes == 1 ? rms_norm<T, Weight, kMode, 1> : rms_norm<T, Weight, kMode, kPack>,
                 {.action = "RMS norm",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(params.rows, threads / team),
                  .threads = threads,
                  .starts_early = current_gpu().hopper},
                 params, Layout<S>{team, S(1.0 / params.width), S(params.epsilon)});
  });
}

}  // namespace opkiln::kernels::norm
