// The gated RMS norm of the chunked sequences' results, in place. Inside the chunked kernel it
// would need whole heads on each SM, which takes twice as long as this does.
//
// A warp takes a token, and each half of it a head at a time.

#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kWarps = 4;
constexpr int kLanes = kChunkDim / 8;
constexpr int kHeadsInFlight = 4;  // for each half warp

template <class T>
__device__ __forceinline__ void normalize_token(const DeltaParams& p, int token) {
  using Piece = Run<T, 8>;
  const int column = 8 * (threadIdx.x % kLanes);
  const bool exists = column < p.value_dim;
  const Run<float, 4> weights[2] = {Run<float, 4>::load(p.norm_weight + column, exists),
                                    Run<float, 4>::load(p.norm_weight + column + 4, exists)};
  for (int first = 0; first < p.value_heads; first += 2 * kHeadsInFlight) {
    const auto head_of = [&](int i) { return first + 2 * i + int(threadIdx.x / kLanes % 2); };
    const auto has = [&](int i) { return exists && head_of(i) < p.value_heads; };
    Piece results[kHeadsInFlight];
    Piece z[kHeadsInFlight];
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      results[i] = Piece::load(p.out_of<T>(token, head_of(i)) + column, has(i));
      z[i] = Piece::load(p.z.at(token, head_of(i)) + column * sizeof(T), has(i));
    }
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) squares = fmaf(results[i][j], results[i][j], squares);
      const float factor = rsqrtf(__fdividef(sum_over<kLanes>(squares), p.value_dim) + p.epsilon);
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j)
        values[j] = results[i][j] * factor * weights[j / 4][j % 4] * silu<T>(z[i][j]);
      if (has(i))
        cuda::store_pack(p.out_of<T>(token, head_of(i)) + column, cuda::narrow<T>(values));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    delta_rule_gated_norm(const __grid_constant__ DeltaParams p) {
  const int token = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  cuda::pdl_wait();
  cuda::pdl_trigger();
  for_each_sequence(
      p.batch, {token, token + 1},
      [&](const Sequence& sequence) { return is_chunked(p, sequence); },
      [&](const Sequence&) { normalize_token<T>(p, token); });
}

}  // namespace

void launch_gated_norm(const DeltaParams& p, Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    cuda::launch(delta_rule_gated_norm<T>,
                 {.action = "gated_delta_rule",
                  .stream = stream,
                  .blocks = ceil_div(p.batch.tokens, kWarps),
                  .threads = kWarps * kWarpSize,
                  .pdl = current_gpu().pdl},
                 p);
  });
}

}  // namespace opkiln::kernels::linear_attention
