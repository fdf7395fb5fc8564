// The gated RMS norm of the delta rule's results, in place. Inside the kernels before it, it would
// need a whole head on each SM, which costs both of them more than this launch does.
//
// A warp takes a few heads, and each lane four neighbouring values of every 128.

#include "kernels/core/divisor.h"
#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kWarps = 4;
constexpr int kHeads = 4;  // for each warp, whose loads are in flight together

template <class T, int kPieces>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    delta_rule_gated_norm(const __grid_constant__ DeltaParams p, const Divisor blocks_per_token) {
  using Piece = Run<T, 4>;
  cuda::pdl_trigger();
  const int token = static_cast<int>(blockIdx.x) / blocks_per_token;
  const int first =
      ((blockIdx.x - token * blocks_per_token) * kWarps + threadIdx.x / kWarpSize) * kHeads;
  const auto column_of = [](int piece) {
    return 4 * (piece * kWarpSize + threadIdx.x % kWarpSize);
  };
  const auto has = [&](int head, int piece) {
    return first + head < p.value_heads && column_of(piece) < p.value_dim;
  };
  if (has(0, 0)) ptx::prefetch_l2(p.norm_weight + column_of(0));
  cuda::pdl_wait();

  Run<float, 4> weights[kPieces];
  Piece results[kHeads][kPieces];
  Piece z[kHeads][kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int column = column_of(piece);
    weights[piece] = Run<float, 4>::load(p.norm_weight + column, has(0, piece));
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      results[head][piece] =
          Piece::load(p.out_of<T>(token, first + head) + column, has(head, piece));
      z[head][piece] =
          Piece::load(p.z.at(token, first + head) + column * sizeof(T), has(head, piece));
    }
  }
  float squares[kHeads] = {};
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i)
      squares[head] = fmaf(results[head][i / 4][i % 4], results[head][i / 4][i % 4], squares[head]);
    squares[head] = sum_over<kWarpSize>(squares[head]);
  }
#pragma unroll
  for (int i = 0; i < kHeads * kPieces; ++i) {
    const int head = i / kPieces;
    const int piece = i % kPieces;
    const float factor = rsqrtf(__fdividef(squares[head], p.value_dim) + p.epsilon);
    float values[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      values[j] = results[head][piece][j] * factor * weights[piece][j] * silu<T>(z[head][piece][j]);
    // Zeros stay, whatever z has for padding.
    if (has(head, piece) && squares[head] != 0)
      Piece::rounded(values).store_global(p.out_of<T>(token, first + head) + column_of(piece));
  }
}

}  // namespace

void launch_gated_norm(const DeltaParams& p, Stream stream) {
  const int blocks = ceil_div(p.value_heads, kWarps * kHeads);
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    cuda::launch(
        p.value_dim <= 4 * kWarpSize ? delta_rule_gated_norm<T, 1> : delta_rule_gated_norm<T, 2>,
        {.action = "gated_delta_rule",
         .stream = stream,
         .blocks = int64_t{p.batch.tokens} * blocks,
         .threads = kWarps * kWarpSize,
         .pdl = current_gpu().pdl},
        p, Divisor(blocks));
  });
}

}  // namespace opkiln::kernels::linear_attention
