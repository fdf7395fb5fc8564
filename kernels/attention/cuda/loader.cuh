// Copies queries, keys and values into tiles of shared memory. A tile is one shared-memory tile of
// cuda/swizzle.cuh for each 128 bytes of a row. Rows that are not wanted and columns past the head
// size become zero without being read, so whatever an unused slot holds never meets a product.
//
// Every kernel uses these per-thread cp.async copies. They follow any page size and skip unused
// slots, and with them prefill is level with cuDNN on dense keys, so there is no path on TMA.
//
// Float8 values arrive packed, each 16 in one of the pieces that they will fill. The thread that
// copied them then widens them in place, so the products know nothing of float8. Only
// float8_mma.cuh takes them packed, in tiles of bytes.
#pragma once

#include "kernels/attention/plan.h"
#include "kernels/cuda/float8.cuh"
#include "kernels/cuda/ptx/cp_async.cuh"
#include "kernels/cuda/swizzle.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {

// The distance from a tile's start to a 16-byte piece of a row.
template <int kTileRows>
__device__ __forceinline__ int place_in_tile(int row, int piece) {
  return piece / 8 * kTileRows * cuda::kSmemTileRowBytes + cuda::swizzled(row, piece % 8);
}

// One warp's share of a tile. Lane i has the address of the share's row i, and eight lanes copy
// each.
template <class T, int kDim, int kTileRows, int kWarps>
struct WarpCopy {
  static constexpr int kRows = kTileRows / kWarps;
  static constexpr int kPieceSize = cuda::Pack<T>::kSize;
  static constexpr int kPieces = kDim / kPieceSize;

  __device__ static int first_row() { return threadIdx.x / cuda::kWarpSize % kWarps * kRows; }
  __device__ static int lane_row() { return first_row() + threadIdx.x % kRows; }

  // The tile's first `wanted` rows count. There may be a policy for L2.
  __device__ __forceinline__ static void start(uint8_t* tile, const char* lane_source, int wanted,
                                               int dim, bool is_aligned, auto... policy) {
    if (is_aligned) {
#pragma unroll
      for (int round = 0; round < kRows / 4; ++round) {
        copy_four_rows(tile, lane_source, wanted, dim, round,
                       [=](uint8_t* to, const char* from, bool is_zero) {
                         ptx::cp_async_zfill(to, from, is_zero, policy...);
                       });
      }
      return;
    }
#pragma unroll 1
    for (int round = 0; round < kRows / 4; ++round) {
      copy_four_rows(tile, lane_source, wanted, dim, round, copy_by_elements);
    }
  }

  // With a T of bytes, they stay packed.
  __device__ __forceinline__ static void start_float8(uint8_t* tile, const char* lane_source,
                                                      int wanted, int dim, bool is_aligned,
                                                      auto... policy) {
    const auto copy_round = [&](int round, auto copy) {
      const char* source = source_in(round, lane_source);
      const int columns = first_row() + owner_in(round) < wanted ? dim : 0;
      for_each_sixteen(round, [&](int first, auto piece_at) {
        copy(tile + piece_at(0), source + first, columns - first);
      });
    };
    if (is_aligned) {
#pragma unroll
      for (int round = 0; round < kRows / 4; ++round)
        copy_round(round, [=](uint8_t* to, const char* from, int left) {
          ptx::cp_async_zfill(to, from, left <= 0, policy...);
        });
      return;
    }
#pragma unroll 1
    for (int round = 0; round < kRows / 4; ++round) {
      copy_round(round, [](uint8_t* to, const char* from, int left) {
#pragma unroll 1
        for (int i = 0; i < 16; ++i) to[i] = i < left ? from[i] : 0;
      });
    }
  }

  // Once this thread's copies have landed.
  __device__ __forceinline__ static void widen_float8(uint8_t* tile) {
    constexpr int kSixteens = ceil_div(kDim, 128);
    uint4 packed[kRows / 4][kSixteens];
#pragma unroll
    for (int round = 0; round < kRows / 4; ++round) {
      int i = 0;
      for_each_sixteen(round, [&](int, auto piece_at) {
        packed[round][i++] = *reinterpret_cast<const uint4*>(tile + piece_at(0));
      });
    }
#pragma unroll
    for (int round = 0; round < kRows / 4; ++round) {
      int i = 0;
      for_each_sixteen(round, [&](int, auto piece_at) {
        const auto [a, b, c, d] = packed[round][i++];
        const uint32_t words[] = {is_swapped() ? c : a, is_swapped() ? d : b, is_swapped() ? a : c,
                                  is_swapped() ? b : d};
#pragma unroll
        for (int piece = 0; piece < sizeof(T); ++piece) {
          cuda::store_pack(reinterpret_cast<T*>(tile + piece_at(piece)),
                           cuda::pack_from_float8<T>(words + piece * kPieceSize / 4));
        }
      });
    }
  }

 private:
  __device__ static int owner_in(int round) {
    return 4 * round + threadIdx.x % cuda::kWarpSize / 8;
  }
  __device__ static const char* source_in(int round, const char* lane_source) {
    return reinterpret_cast<const char*>(
        __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(lane_source), owner_in(round)));
  }

  // Half of a row's lanes take their pieces the other way round, which avoids bank conflicts.
  __device__ static bool is_swapped() { return threadIdx.x % 8 >= 4; }

  // Calls `body(first_column, piece_at)` for each 16 values that this lane has in a round.
  template <class Body>
  __device__ __forceinline__ static void for_each_sixteen(int round, Body body) {
#pragma unroll
    for (int first = 0; first < kDim; first += 128) {
      const int own = threadIdx.x % 8 * 16;
      if (kDim < 128 && own >= kDim) continue;
      body(first + own, [&](int i) {
        return first / kPieceSize / 8 * kTileRows * cuda::kSmemTileRowBytes +
               place_in_tile<kTileRows>(first_row() + owner_in(round),
                                        own / kPieceSize + (i ^ is_swapped() * sizeof(T) / 2));
      });
    }
  }

  template <class Copy>
  __device__ __forceinline__ static void copy_four_rows(uint8_t* tile, const char* lane_source,
                                                        int wanted, int dim, int round, Copy copy) {
    const int row = first_row() + owner_in(round);
    const int piece = threadIdx.x % 8;
    const char* source = source_in(round, lane_source);
#pragma unroll
    for (int smem_tile = 0; smem_tile < kPieces / 8; ++smem_tile) {
      copy(tile + place_in_tile<kTileRows>(0, 8 * smem_tile) + cuda::swizzled(row, piece),
           source + 16 * piece + cuda::kSmemTileRowBytes * smem_tile,
           row >= wanted || (8 * smem_tile + piece) * kPieceSize >= dim);
    }
  }

  __device__ static void copy_by_elements(uint8_t* to, const char* from, bool is_zero) {
    cuda::Pack<T> pack = {};
    if (!is_zero) {
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) pack.values[i] = reinterpret_cast<const T*>(from)[i];
    }
    cuda::store_pack(reinterpret_cast<T*>(to), pack);
  }
};

template <class T, int kDim, int kRows, int kWarps>
__device__ __forceinline__ void load_queries(uint8_t* tile, const Params& p, const Rows& rows) {
  using Copy = WarpCopy<T, kDim, kRows, kWarps>;
  const int row = Copy::lane_row() < rows.count ? Copy::lane_row() : 0;
  Copy::start(tile, rows.source(p, row), rows.count, p.dim, true);
}

// Has L2 fetch one key and value for each thread, from the start of a task whose range may be
// wrong.
template <class T>
__device__ __forceinline__ void prefetch_keys(const Params& p, const Task& task) {
  if (p.sinks != nullptr && threadIdx.x * 32 < p.heads())
    ptx::prefetch_l2(p.sinks + threadIdx.x * 32);
  const int64_t key = int64_t{task.keys.begin} + threadIdx.x;
  if (key < 0 || key >= task.keys.end) return;
  const int64_t page = p.pages_of(task.sequence)[int(key) / p.page_size];
  if (!is_page(p, page)) return;
#pragma unroll 1
  for (int offset = 0; offset < p.dim * (p.k.is_float8 ? 1 : sizeof(T)); offset += 128) {
    ptx::prefetch_l2(p.k.at(page, int(key) % p.page_size, task.rows.kv_head) + offset);
    ptx::prefetch_l2(p.v.at(page, int(key) % p.page_size, task.rows.kv_head) + offset);
  }
}

// Walks a task's keys tile by tile: load_keys, then load_values. A tile's page ids are asked for
// one tile ahead, and not touched until they are needed.
template <class T, int kDim, int kKeys, int kWarps, bool kIsFloat8>
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& p, const Task& task, bool is_aligned)
      : p_(p),
        table_(p.pages_of(task.sequence)),
        kv_head_(task.rows.kv_head),
        keys_(task.keys),
        is_aligned_(is_aligned) {
    look_up();
  }

  __device__ bool has_more() const { return keys_.size() > 0; }
  // In this lane.
  __device__ bool met_bad_page() const { return met_bad_page_; }

  __device__ __forceinline__ void load_keys(uint8_t* tile, auto... policy) {
    const bool is_bad = high_word_ != 0 || low_word_ >= uint32_t(p_.pages);
    met_bad_page_ |= is_bad;
    const int page = is_bad ? 0 : low_word_;
    const char* key = p_.k.at(page, slot_, kv_head_);
    value_ = p_.v.at(page, slot_, kv_head_);
    wanted_ = keys_.size();
    keys_.begin += kKeys;
    look_up();
    start(tile, key, policy...);
  }

  __device__ __forceinline__ void load_values(uint8_t* tile, auto... policy) {
    start(tile, value_, policy...);
  }

  // Once this thread's copies to a tile have landed, and before any thread reads it.
  __device__ __forceinline__ static void finish(uint8_t* tile) {
    if constexpr (kIsFloat8 && sizeof(T) > 1) Copy::widen_float8(tile);
  }

 private:
  using Copy = WarpCopy<T, kDim, kKeys, kWarps>;

  __device__ __forceinline__ void start(uint8_t* tile, const char* source, auto... policy) const {
    if constexpr (sizeof...(policy) > 0) tile = ptx::non_uniform(tile);
    if constexpr (kIsFloat8) {
      Copy::start_float8(tile, source, wanted_, p_.dim, is_aligned_, policy...);
    } else {
      Copy::start(tile, source, wanted_, p_.dim, is_aligned_, policy...);
    }
  }

  __device__ __forceinline__ void look_up() {
    const int key = keys_.begin + Copy::lane_row();
    const int entry = key / p_.page_size;
    slot_ = key - entry * p_.page_size;
    const uint32_t* words =
        static_cast<const uint32_t*>(table_.data) + entry * (table_.stride << table_.is_int64);
    const bool is_wanted = key < keys_.end;
    low_word_ = is_wanted ? words[0] : 0;
    high_word_ = is_wanted && table_.is_int64 ? words[1] : 0;
  }

  const Params& p_;
  const Indices table_;
  const int kv_head_;
  Range keys_;  // still to load
  const bool is_aligned_;
  bool met_bad_page_ = false;

  uint32_t low_word_;  // of the page id of this lane's next key
  uint32_t high_word_;
  int slot_;

  const char* value_;  // of this lane's current key
  int wanted_;
};

}  // namespace opkiln::kernels::attention
