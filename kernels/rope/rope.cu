// Rotary embedding (RoPE), with the norms of Q and K and the cache write in the same launch.
//
// A block takes one token, or some of its heads. Its threads first work out one angle each, while
// their values are on the way, and share them. A thread then has kLanes pairs of one head.
//
// A brief launch that PDL starts early first warms up: it goes through the same code and stores
// nothing, so that its instructions and parameters are at hand when the previous kernel ends.

#include "kernels/core/divisor.h"
#include "kernels/cuda/float8.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/rope/rope.h"

namespace opkiln::kernels::rope {
namespace {

constexpr int kThreads = 128;

struct Layout {
  Divisor blocks;  // for each token
  Divisor shares;  // threads for each head
  bool warms_up;
};

// They are rounded to T first, as they would be on their way through kv_cache_write.
template <class T, int kLanes>
__device__ __forceinline__ void store_float8(uint8_t* to, const float (&values)[kLanes],
                                             float scale) {
  struct alignas(kLanes) {
    uint8_t bytes[kLanes];
  } all;
#pragma unroll
  for (int i = 0; i < kLanes; ++i)
    all.bytes[i] = cuda::to_float8(kv_cache::held_for_float8(T(values[i]), scale));
  *reinterpret_cast<decltype(all)*>(to) = all;
}

template <class T, int kLanes, bool kIsInterleaved, bool kNormalizes>
__device__ __forceinline__ void rotate_share(const Params& p, const Layout& layout, bool is_real) {
  using S = Compute<T>;
  using Values = cuda::Lanes<T, kLanes>;
  extern __shared__ __align__(16) uint8_t shared[];
  auto* cosines = reinterpret_cast<S*>(shared);
  S* sines = cosines + p.pairs;

  const kv_cache::CacheWrite& write = p.write;
  const int token = static_cast<int>(blockIdx.x) / layout.blocks;
  const int thread = (blockIdx.x - token * layout.blocks) * kThreads + threadIdx.x;
  const int head = thread / layout.shares;  // the queries, then the keys, then the values
  const int pair = (thread - head * layout.shares) * kLanes;
  const int key = head - p.heads;
  const int value = key - static_cast<int>(write.heads);
  const bool exists = value < write.heads;
  const bool rotates = value < 0 && pair < p.pairs;
  const bool is_split = rotates && !kIsInterleaved;
  const int places[] = {is_split ? pair : 2 * pair, is_split ? pair + p.pairs : 2 * pair + kLanes};
  const char* from = key < 0     ? p.q.at(token, head)
                     : value < 0 ? write.k.at(token, key)
                                 : write.v.at(token, value);

  if (is_real) cuda::pdl_wait();
  const int64_t position = p.positions[token];
  const int64_t slot = key < 0 || !exists ? 0 : write.slots[token];
  Values loaded[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (exists && is_real) loaded[i] = Values::load(reinterpret_cast<const T*>(from) + places[i]);
  }
  using Floats = cuda::Lanes<float, kNormalizes ? kLanes : 1>;
  Values weights[2] = {};
  Floats wide_weights[2] = {};
  if (kNormalizes && value < 0) {
    const void* norm = key < 0 ? p.q_norm : p.k_norm;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (p.has_float32_norms) {
        wide_weights[i] = Floats::load(static_cast<const float*>(norm) + places[i]);
      } else {
        weights[i] = Values::load(static_cast<const T*>(norm) + places[i]);
      }
    }
  }
  for (int i = threadIdx.x; i < p.pairs; i += kThreads) {
    if constexpr (std::is_same_v<S, double>) {
      sincospi(p.half_turns(position, i), sines + i, cosines + i);
    } else {
      sincospif(static_cast<float>(p.half_turns(position, i)), sines + i, cosines + i);
    }
  }
  __syncthreads();
  const bool stores = is_real && exists && (key < 0 || write.has(slot));

  S values[2][kLanes];
#pragma unroll
  for (int i = 0; i < 2 * kLanes; ++i)
    values[i / kLanes][i % kLanes] = loaded[i / kLanes][i % kLanes];
  if constexpr (kNormalizes) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      squares += values[0][i] * values[0][i] + values[1][i] * values[1][i];
#pragma unroll 1
    for (int distance = p.dim / (4 * kLanes); distance > 0; distance /= 2)
      squares += __shfl_xor_sync(cuda::kAllLanes, squares, distance);
    const float scale = rsqrtf(__fdividef(squares, p.dim) + p.epsilon);
    const float of_values = p.normalizes_values ? scale : 1;
#pragma unroll
    for (int i = 0; i < 2 * kLanes; ++i) {
      S& own = values[i / kLanes][i % kLanes];
      const float weight = weights[i / kLanes][i % kLanes] + wide_weights[i / kLanes][i % kLanes];
      own *= value < 0 ? scale * weight : of_values;
    }
  }
  if (rotates) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int first = kIsInterleaved ? 2 * i : i;
      const int second = kIsInterleaved ? first + 1 : first + kLanes;
      rotate(values[first / kLanes][first % kLanes], values[second / kLanes][second % kLanes],
             cosines[pair + i], sines[pair + i]);
    }
  }
  T* to = static_cast<T*>(p.out) + (int64_t{token} * p.heads + head) * p.dim;
  if (key >= 0 && exists) {
    const kv_cache::Cache& cache = value < 0 ? write.k_cache : write.v_cache;
    to = reinterpret_cast<T*>(
        cache.at(slot / write.page_size, slot % write.page_size, value < 0 ? key : value));
    if constexpr (!std::is_same_v<T, double>) {
      if (cache.is_float8) {
        const float scale = cache.scale(value < 0 ? key : value);
#pragma unroll
        for (int i = 0; i < 2 && stores; ++i)
          store_float8<T>(reinterpret_cast<uint8_t*>(to) + places[i], values[i], scale);
        return;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (stores) Values::store(to + places[i], values[i]);
  }
}

template <class T, int kLanes, bool kIsInterleaved, bool kNormalizes>
__global__ void __launch_bounds__(kThreads)
    rotate_heads(const __grid_constant__ Params p, const __grid_constant__ Layout layout) {
  cuda::pdl_trigger();
#pragma unroll 1
  for (bool is_real = !layout.warms_up;; is_real = true) {
    rotate_share<T, kLanes, kIsInterleaved, kNormalizes>(p, layout, is_real);
    if (is_real) return;
    __syncthreads();
  }
}

template <class T, int kLanes, bool kNormalizes = false>
void launch_rotation(const Params& p, Stream stream) {
  const int shares = p.dim / (2 * kLanes);
  const int blocks = ceil_div<int64_t>((p.heads + 2 * p.write.heads) * shares, kThreads);
  const Gpu gpu = current_gpu();
  const bool warms_up = gpu.pdl && p.tokens * blocks <= 2 * gpu.sms;
  cuda::launch(p.is_interleaved ? rotate_heads<T, kLanes, true, kNormalizes>
                                : rotate_heads<T, kLanes, false, kNormalizes>,
               {.action = "rope",
                .stream = stream,
                .blocks = p.tokens * blocks,
                .threads = kThreads,
                .shared_bytes = static_cast<int>(2 * p.pairs * sizeof(Compute<T>)),
                .pdl = gpu.pdl},
               p, Layout{blocks, shares, warms_up});
}

}  // namespace

void run_cuda(const Params& p, Stream stream) {
  cuda::Floats::dispatch_with_float64(p.dtype, [&]<class T>() {
    constexpr int kPack = cuda::Pack<T>::kSize;
    if constexpr (!std::is_same_v<T, double>) {
      if (p.q_norm != nullptr) return launch_rotation<T, kPack, true>(p, stream);
    }
    p.has_packs() ? launch_rotation<T, kPack>(p, stream) : launch_rotation<T, 1>(p, stream);
  });
}

}  // namespace opkiln::kernels::rope
