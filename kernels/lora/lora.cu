// LoRA as two kernels on CUDA cores, with float32 between them.
//
//   shrink   h = norm(x) * a^T     a block takes kTile tokens and kTile ranks of one adapter, and
//   its
//                                  threads share the columns
//   expand   out = y + h * b^T     a thread takes two neighbouring rows of b for a tile of tokens,
//   so
//                                  it can apply the gate; the block goes through the tile's
//                                  adapters
//
// In a decode step their time is all latency, so few tokens get the smallest tiles, and loads are
// unconditional, which lets them all be in flight at once. The shrink triggers PDL only after its
// own wait. So all inputs are final when the expand starts, and it has b in registers before h is
// ready.

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/lora/lora.h"
#include "kernels/math/activations.h"

namespace opkiln::kernels::lora {
namespace {

using cuda::kWarpSize;

constexpr int kShrinkThreads = 256;
constexpr int kExpandThreads = 128;
// With more, the blocks of the smallest tiles would take several waves.
constexpr int kFewTokens = 4;

// A bit for each token of the tile that has this adapter.
template <int kTile>
__device__ __forceinline__ unsigned users_of(const Params& p, int64_t first_token, int adapter) {
  unsigned users = 0;
#pragma unroll
  for (int t = 0; t < kTile; ++t) {
    if (first_token + t < p.tokens && p.ids.value_or(first_token + t, 0) == adapter)
      users |= 1 << t;
  }
  return users;
}

// `Norm` is the norm weight's type, or void. Asking for one block on an SM lets ptxas issue all
// loads first.
template <class T, class Norm, int kTile, int kLanes>
__global__ void __launch_bounds__(kShrinkThreads, kTile == 1 ? 1 : 2)
    shrink(const __grid_constant__ Params p) {
  constexpr bool kHasNorm = !std::is_void_v<Norm>;
  using Weight = std::conditional_t<kHasNorm, Norm, T>;
  const unsigned rank_tiles = ceil_div(p.max_rank, kTile);
  const int first_rank = blockIdx.x % rank_tiles * kTile;
  const int adapter = blockIdx.x / rank_tiles % p.adapters;
  const int64_t first_token = int64_t{blockIdx.x / rank_tiles / p.adapters} * kTile;
  const Factors& factors = p.factors[adapter];
  const int ranks = min(kTile, factors.rank - first_rank);
  const T* rows = static_cast<const T*>(factors.a) + first_rank * p.columns;
  if (first_token == 0) {
    constexpr int kSector = 32 / sizeof(T);
    for (int64_t at = threadIdx.x * kSector; at < ranks * p.columns; at += kShrinkThreads * kSector)
      ptx::prefetch_l2(rows + at);
  }
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const unsigned users = users_of<kTile>(p, first_token, adapter);
  if (ranks <= 0 || users == 0) return;

  // A token's last sum is that of its squares. Past the edges, the last token or rank repeats.
  float sums[kTile][kTile + 1] = {};
  // The long rows are those of an MLP's last product, which has no norm.
  constexpr int kInFlight = kTile == 1 && !kHasNorm ? 4 : 2;
  constexpr int kStride = kShrinkThreads * kLanes;
  for (int64_t start = threadIdx.x * kLanes; start < p.columns; start += kInFlight * kStride) {
    cuda::Lanes<T, kLanes> a[kInFlight][kTile], x[kInFlight][kTile];
    cuda::Lanes<Weight, kLanes> norm[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int64_t at = min(start + step * kStride, p.columns - kLanes);
      if (kHasNorm) norm[step] = norm[step].load(static_cast<const Weight*>(p.norm_weight) + at);
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        a[step][i] = a[step][i].load(rows + min(i, ranks - 1) * p.columns + at);
        x[step][i] = x[step][i].load(static_cast<const T*>(p.x) +
                                     min(first_token + i, p.tokens - 1) * p.columns + at);
      }
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const bool is_there = start + step * kStride < p.columns;
#pragma unroll
      for (int pair = 0; pair < kTile * kLanes; ++pair) {
        const int t = pair % kTile, lane = pair / kTile;
        float value = is_there ? x[step][t][lane] : 0;
        if constexpr (kHasNorm) {
          sums[t][kTile] = fmaf(value, value, sums[t][kTile]);
          value *= norm[step][lane];
        }
#pragma unroll
        for (int r = 0; r < kTile; ++r) sums[t][r] = fmaf(value, a[step][r][lane], sums[t][r]);
      }
    }
  }

  __shared__ float of_warps[kTile][kTile + 1][kShrinkThreads / kWarpSize];
#pragma unroll
  for (int pair = 0; pair < kTile * (kTile + 1); ++pair) {
    const int t = pair / (kTile + 1), r = pair % (kTile + 1);
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      sums[t][r] += __shfl_xor_sync(cuda::kAllLanes, sums[t][r], distance);
    if (threadIdx.x % kWarpSize == 0) of_warps[t][r][threadIdx.x / kWarpSize] = sums[t][r];
  }
  __syncthreads();
  const int t = threadIdx.x / kTile, r = threadIdx.x % kTile;
  if (t >= kTile || (users >> t & 1) == 0 || r >= ranks) return;
  float sum = 0, squares = 0;
#pragma unroll
  for (int warp = 0; warp < kShrinkThreads / kWarpSize; ++warp)
    sum += of_warps[t][r][warp], squares += of_warps[t][kTile][warp];
  if (kHasNorm && p.columns > 0) sum *= rsqrtf(squares / p.columns + p.epsilon);
  static_cast<float*>(p.workspace)[(first_token + t) * p.max_rank + first_rank + r] = sum;
}

// Two neighbouring values, loaded as one word.
template <class T>
struct Two {
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, uint2>;

  __device__ float operator[](int i) const { return reinterpret_cast<const T*>(&word)[i]; }

  Word word;
};

// kRanks of b are in flight at once.
template <class T, int kTile, int kRanks>
__global__ void __launch_bounds__(kExpandThreads) expand(const __grid_constant__ Params p) {
  static_assert(kTile * kRanks <= kExpandThreads);
  using Word = typename Two<T>::Word;
  cuda::pdl_trigger();
  const unsigned row_tiles = ceil_div<int64_t>(p.rows, 2 * kExpandThreads);
  const int64_t first_token = int64_t{blockIdx.x / row_tiles} * kTile;
  const int64_t row = 2 * (int64_t{blockIdx.x % row_tiles} * kExpandThreads + threadIdx.x);
  const int64_t rows[2] = {min(row, p.rows - 1), min(row + 1, p.rows - 1)};
  const int64_t pitch = ceil_div<int64_t>(p.rows, 2);
  for (int adapter = 0; adapter < p.adapters && first_token == 0; ++adapter) {
    // The later ranks come to L2. Eight neighbouring threads read one sector of each.
    for (int r = kRanks + threadIdx.x % 8; r < p.factors[adapter].rank; r += 8)
      ptx::prefetch_l2(static_cast<const Word*>(p.factors[adapter].b) + r * pitch + rows[0] / 2);
  }

  float y[kTile][2], updates[kTile][2] = {};
#pragma unroll
  for (int t = 0; t < kTile; ++t) {
    const T* from = static_cast<const T*>(p.y) + min(first_token + t, p.tokens - 1) * p.rows;
    y[t][0] = from[rows[0]], y[t][1] = from[rows[1]];
  }
  __shared__ alignas(16) float hidden[kRanks][kTile];
  for (int adapter = 0; adapter < p.adapters; ++adapter) {
    const Factors& factors = p.factors[adapter];
    const unsigned users = users_of<kTile>(p, first_token, adapter);
    if (users == 0) continue;
    float sums[kTile][2] = {};
    for (int first = 0; first < factors.rank; first += kRanks) {
      // Past the end the last rank repeats, and meets an h of 0.
      Two<T> b[kRanks];
      const Word* from = static_cast<const Word*>(factors.b) + first * pitch + rows[0] / 2;
#pragma unroll
      for (int i = 0; i < kRanks; ++i) {
        b[i].word = *from;
        from += first + i + 1 < factors.rank ? pitch : 0;
      }
      cuda::pdl_wait();
      const int t = threadIdx.x / kRanks, r = threadIdx.x % kRanks;
      const bool is_used = (users >> t & 1) != 0 && first + r < factors.rank;
      const float* h = static_cast<const float*>(p.workspace) + (first_token + t) * p.max_rank;
      const float own = is_used ? h[first + r] : 0;
      __syncthreads();
      if (t < kTile) hidden[r][t] = own;
      __syncthreads();
#pragma unroll
      for (int pair = 0; pair < kRanks * kTile; ++pair) {
        const int i = pair / kTile, token = pair % kTile;
        sums[token][0] = fmaf(hidden[i][token], b[i][0], sums[token][0]);
        sums[token][1] = fmaf(hidden[i][token], b[i][1], sums[token][1]);
      }
    }
    // Selected, not added, so that a NaN in one adapter spares the tokens of the others.
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if ((users >> t & 1) != 0) updates[t][0] = sums[t][0], updates[t][1] = sums[t][1];
    }
  }

  cuda::pdl_wait();  // A block with no adapter must not let the next kernel outrun the shrink.
#pragma unroll
  for (int t = 0; t < kTile; ++t) {
    const int64_t token = first_token + t;
    if (token >= p.tokens || row >= p.rows) return;
    const int64_t id = p.ids.value_or(token, 0);
    if (id < -1 || id >= p.adapters) updates[t][0] = updates[t][1] = NAN;
    const float first = y[t][0] + updates[t][0], second = y[t][1] + updates[t][1];
    T* out = static_cast<T*>(p.out);
    if (p.is_gated) {
      out[(token * p.rows + row) / 2] = T(math::Activations<float>::silu(first) * second);
    } else {
      out[token * p.rows + row] = T(first);
      if (row + 1 < p.rows) out[token * p.rows + row + 1] = T(second);
    }
  }
}

template <class T, int kShrinkTile, int kExpandTile, int kRanks>
void launch_both(const Params& p, Stream stream) {
  constexpr int kPack = cuda::Pack<T>::kSize;
  const bool pdl = current_gpu().pdl;
  if (p.max_rank > 0) {
    const auto kernel_for = [&]<class Norm>() {
      return p.columns % kPack == 0 ? shrink<T, Norm, kShrinkTile, kPack>
                                    : shrink<T, Norm, kShrinkTile, 1>;
    };
    cuda::launch(p.norm_weight == nullptr ? kernel_for.template operator()<void>()
                 : p.has_float32_norm     ? kernel_for.template operator()<float>()
                                          : kernel_for.template operator()<T>(),
                 {.action = "LoRA's shrink",
                  .stream = stream,
                  .blocks = ceil_div<int64_t>(p.tokens, kShrinkTile) * p.adapters *
                            ceil_div(p.max_rank, kShrinkTile),
                  .threads = kShrinkThreads,
                  .pdl = pdl},
                 p);
  }
  cuda::launch(expand<T, kExpandTile, kRanks>,
               {.action = "LoRA's expand",
                .stream = stream,
                .blocks = ceil_div<int64_t>(p.tokens, kExpandTile) *
                          ceil_div<int64_t>(p.rows, 2 * kExpandThreads),
                .threads = kExpandThreads,
                .pdl = pdl && p.max_rank > 0},
               p);
}

}  // namespace

void run_cuda(const Params& params, Stream stream) {
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    if (params.tokens <= kFewTokens) return launch_both<T, 1, 1, 64>(params, stream);
    launch_both<T, 4, 8, 16>(params, stream);
  });
}

}  // namespace opkiln::kernels::lora
