// Copies new keys and values to their slots. A thread moves one piece of each: 16 bytes if every
// address allows, or else 2. For a float8 cache it rounds one value.

#include "kernels/cuda/float8.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/kv_cache/kv_cache.h"

namespace opkiln::kernels::kv_cache {
namespace {

constexpr int kThreads = 128;

template <class Piece>
__device__ __forceinline__ void store(const Cache& cache, char* head_start, int64_t head,
                                      int64_t index, Piece piece) {
  if constexpr (std::is_same_v<Piece, uint4> || std::is_same_v<Piece, uint16_t>) {
    reinterpret_cast<Piece*>(head_start)[index] = piece;
  } else {
    head_start[index] = cuda::to_float8(held_for_float8(piece, cache.scale(head)));
  }
}

template <class Piece>
__global__ void __launch_bounds__(kThreads) write_cache(const CacheWrite w) {
  cuda::pdl_trigger();
  const int64_t pieces = w.head_bytes / sizeof(Piece);
  cuda::pdl_wait();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
       index < w.tokens * w.heads * pieces; index += int64_t{gridDim.x} * kThreads) {
    const int64_t piece = index % pieces;
    const int64_t head = index / pieces % w.heads;
    const int64_t token = index / pieces / w.heads;
    const int64_t slot = w.slots[token];
    const Piece key = reinterpret_cast<const Piece*>(w.k.at(token, head))[piece];
    const Piece value = reinterpret_cast<const Piece*>(w.v.at(token, head))[piece];
    if (!w.has(slot)) continue;
    const int64_t page = slot / w.page_size;
    store(w.k_cache, w.k_cache.at(page, slot % w.page_size, head), head, piece, key);
    store(w.v_cache, w.v_cache.at(page, slot % w.page_size, head), head, piece, value);
  }
}

template <class Piece>
void launch_write(const CacheWrite& write, Stream stream) {
  const int64_t pieces = write.tokens * write.heads * write.head_bytes / sizeof(Piece);
  cuda::launch(write_cache<Piece>,
               {.action = "kv_cache_write",
                .stream = stream,
                .blocks = min(cuda::kMaxBlocks, ceil_div<int64_t>(pieces, kThreads)),
                .threads = kThreads,
                .pdl = current_gpu().pdl},
               write);
}

}  // namespace

void run_cuda(const CacheWrite& write, Stream stream) {
  if (write.k_cache.is_float8)
    return cuda::Floats::dispatch(write.dtype, [&]<class T>() { launch_write<T>(write, stream); });
  const bool is_aligned = write.head_bytes % 16 == 0 && write.k.is_aligned() &&
                          write.v.is_aligned() && write.k_cache.is_aligned() &&
                          write.v_cache.is_aligned();
  is_aligned ? launch_write<uint4>(write, stream) : launch_write<uint16_t>(write, stream);
}

}  // namespace opkiln::kernels::kv_cache
