// What a warp of the one-query kernel does with its columns of the result: it adds up the tiles'
// parts and the splits', and stores them.
#pragma once

#include <cfloat>
#include <numbers>

#include "kernels/attention/cuda/decode/one_query/block.cuh"
#include "kernels/attention/softmax_merge.h"
#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/cluster.cuh"

namespace opkiln::kernels::attention::one_query {

// Two heads' online softmax, with some of their columns.
template <int kM16>
struct Running {
  float4 state = {-FLT_MAX, -FLT_MAX, 0, 0};
  float acc[kM16][4] = {};

  // `part(i, m16, d)` gives the accumulators that go with `states[i]`.
  template <int kParts, class Part>
  __device__ __forceinline__ void merge(const float4 (&states)[kParts], Part part) {
    float2 top = {state.x, state.y};
#pragma unroll
    for (const float4& other : states) top = {fmaxf(top.x, other.x), fmaxf(top.y, other.y)};
    const auto factors = [&](const float4& of) {
      return float2{ptx::ex2_approx_ftz(of.x - top.x), ptx::ex2_approx_ftz(of.y - top.y)};
    };
    const float2 own = factors(state);
    state = {top.x, top.y, state.z * own.x, state.w * own.y};
#pragma unroll
    for (int i = 0; i < 4 * kM16; ++i) acc[i / 4][i % 4] *= i % 2 == 0 ? own.x : own.y;
#pragma unroll
    for (int other = 0; other < kParts; ++other) {
      const float2 factor = factors(states[other]);
      state.z = fmaf(states[other].z, factor.x, state.z);
      state.w = fmaf(states[other].w, factor.y, state.w);
#pragma unroll
      for (int m16 = 0; m16 < kM16; ++m16) {
        float d[4] = {};
        part(other, m16, d);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          acc[m16][i] = fmaf(d[i], i % 2 == 0 ? factor.x : factor.y, acc[m16][i]);
      }
    }
  }
};

// Sends the warp's columns to the block that has them.
template <int kDim, int kM16>
__device__ __forceinline__ void send_part(Storage<kDim>& memory, const Place& at,
                                          const Running<kM16>& own) {
  auto* part = memory.parts[at.warp - at.owner() + at.split];
  const uint32_t to = ptx::mapa_shared(at.owner(), ptx::shared_address(&part[0][at.lane]));
  const uint32_t arrived = ptx::mapa_shared(at.owner(), memory.arrived[at.warp].address());
  ptx::st_async(to, own.state, arrived);
#pragma unroll
  for (int m16 = 0; m16 < kM16; ++m16) {
    const float* acc = own.acc[m16];
    ptx::st_async(to + (1 + m16) * sizeof(part[0]), {acc[0], acc[1], acc[2], acc[3]}, arrived);
  }
}

// Merges what the other blocks have sent.
template <int kDim, int kM16>
__device__ __forceinline__ void receive_parts(Storage<kDim>& memory, const Place& at,
                                              Running<kM16>& all) {
  const auto* parts = memory.parts + (at.warp - at.split);
#if __CUDA_ARCH__ >= 900
  if (ptx::elect_sync()) memory.arrived[at.warp].arrive_expect_tx((at.splits - 1) * sizeof(*parts));
#endif
  __syncwarp();
  memory.arrived[at.warp].wait(0);
  const auto other = [&](int i) { return parts[at.split ^ (i + 1)]; };
  float4 states[kWarps - 1];
#pragma unroll
  for (int i = 0; i < kWarps - 1; ++i)
    states[i] = i + 1 < at.splits ? other(i)[0][at.lane] : float4{-INFINITY, -INFINITY};
  all.merge(states, [&](int i, int m16, float(&part)[4]) {
    const float4 four = i + 1 < at.splits ? other(i)[1 + m16][at.lane] : float4{};
    part[0] = four.x, part[1] = four.y, part[2] = four.z, part[3] = four.w;
  });
}

// The results of one of a lane's two heads. `row` counts in `out` and `lse`.
template <int kDim, int kM16, class T>
__device__ __forceinline__ void store_head(T* out, float* lse, int row, const Place& at,
                                           const Running<kM16>& all, int which, bool is_bad,
                                           bool has_sink = false, float sink = 0) {
  const float sum = which == 0 ? all.state.z : all.state.w;
  SoftmaxState softmax{(which == 0 ? all.state.x : all.state.y) * std::numbers::ln2_v<float>,
                       is_bad ? NAN : sum};
  float factor = has_sink ? softmax.add_sink(sink) : 1;
  factor *= softmax.row_sum == 0 ? 0 : ptx::rcp_approx_ftz(softmax.row_sum);
  const bool exists = 2 * at.quarter() + which < at.heads;
  const int column = at.warp * 16 * kM16 + at.quad();
#pragma unroll
  for (int j = 0; j < 2 * kM16; ++j) {
    if (exists) out[row * kDim + column + 8 * j] = T(all.acc[j / 2][j % 2 * 2 + which] * factor);
  }
  if (exists && column == 0) lse[row] = softmax.row_max + __logf(softmax.row_sum);
}

// By each warp that has columns, with its block's results for those.
template <class T, int kDim, int kM16>
__device__ __forceinline__ void finish(const Params& p, const OneQuery& plan, Storage<kDim>& memory,
                                       const Place& at, Running<kM16>& own, bool is_bad) {
  const int head = at.first_head + 2 * at.quarter();  // and the next
  const int row = at.sequence * p.heads() + head;
  if (plan.leaves_parts()) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      store_head<kDim>(plan.out, plan.lse, (row + i) * at.splits + at.split, at, own, i, is_bad);
    return;
  }
  if (at.owner() != at.split) return send_part(memory, at, own);
  float sinks[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (p.sinks != nullptr && 2 * at.quarter() + i < at.heads) sinks[i] = p.sinks[head + i];
  }
  if (at.splits > 1) receive_parts(memory, at, own);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    store_head<kDim>(static_cast<T*>(p.out), p.lse, row + i, at, own, i, is_bad, p.sinks != nullptr,
                     sinks[i]);
}

}  // namespace opkiln::kernels::attention::one_query
