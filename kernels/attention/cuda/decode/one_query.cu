// Decode in one launch, for few and short sequences of one query, in 16 bits. Such a call is all
// latency, and a warp takes about 3 ns for an instruction, so the way through it is kept short.
//
// A cluster takes up to eight heads of a GQA group, as the columns of each mma. Its blocks take
// tiles of 16 keys in turn. In a round,
//
//   1. each warp has one tile. It copies its K and V to shared memory, and leaves the softmax
//      weights there;
//   2. each warp has some columns of V, for all of the block's tiles.
//
// Last, each warp sends its columns to the one block that merges and stores those.

#include <cfloat>
#include <numbers>

#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/softmax_merge.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/mbarrier.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {
namespace {

constexpr int kWarps = OneQuery::kWarps;
constexpr int kKeys = OneQuery::kTileKeys;

template <int kDim>
struct Storage {
  static constexpr int kTiles = OneQuery::round_tiles(kDim);
  static constexpr int kM16 = max(kDim / 16 / kWarps, 1);  // tiles of V's columns for a warp
  static constexpr int kPitch = 2 * kDim + 16;             // the padding avoids bank conflicts

  uint8_t keys[kTiles][kKeys][kPitch];
  uint8_t values[kTiles][kKeys][kPitch];
  uint2 weights[kTiles][cuda::kWarpSize];  // as B operands
  float4 states[kTiles][4];                // the maximum and the sum of two heads
  // What arrives from each block for each warp here: its states, and then its accumulators.
  float4 parts[kWarps][1 + kM16][cuda::kWarpSize];
  ptx::Mbarrier arrived[kWarps];
};

// Where a warp is in a sequence. Tiles start at multiples of 16, so each lies in one page.
struct Walk {
  __device__ Walk(const Params& p, int sequence, int own_key)
      : end(length_of(p, sequence)), key((begin(p) & -kKeys) + own_key) {}

  // Negative if it is bad.
  __device__ static int length_of(const Params& p, int sequence) {
    const int64_t length = p.lengths[sequence];
    return length < 0 || length > p.capacity ? -1 : length;
  }

  __device__ int begin(const Params& p) const { return max(end - p.window, 0); }
  // Negative if it is bad, or if the tile has no key.
  __device__ int page(const Params& p, int sequence) const {
    const int64_t id = key < end ? p.pages_of(sequence)[key / p.page_size] : -1;
    return is_page(p, id) ? id : -1;
  }

  int end;
  int key;
};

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

// What a block and its threads have, all of which is known before the previous kernel ends.
struct Place {
  __device__ Place(const Params& p, const OneQuery& plan)
      : warp(ptx::uniform_warp_index()),
        lane(threadIdx.x % cuda::kWarpSize),
        size(1 << plan.size_log2),
        rank(blockIdx.x & (size - 1)) {
    const int cluster = blockIdx.x >> plan.size_log2;
    const int own = cluster % plan.clusters;
    sequence = cluster / plan.clusters;
    kv_head = own % p.kv_heads;
    first_head = kv_head * p.group + own / p.kv_heads * 8;
    heads = (kv_head + 1) * p.group - first_head;
  }

  __device__ int owner() const { return warp & (size - 1); }  // of this warp's columns
  __device__ int quad() const { return lane / 4; }
  __device__ int quarter() const { return lane % 4; }

  int warp;
  unsigned lane;
  int size;  // of the cluster
  int rank;
  int sequence;
  int kv_head;
  int first_head;
  int heads;  // from there to the end of the group
};

template <int kDim>
__device__ __forceinline__ void prefetch_tiles(const Params& p, const Place& at, Walk walk,
                                               int step) {
#pragma unroll 1
  for (; walk.key < walk.end; walk.key += step) {
    const int page = walk.page(p, at.sequence);
    const char* row = (at.lane < kKeys ? p.k : p.v)
                          .at(page, walk.key % p.page_size + at.lane % kKeys, at.kv_head);
#pragma unroll
    for (int offset = 0; offset < 2 * kDim; offset += 128) {
      if (page >= 0) ptx::prefetch_l2(row + offset);
    }
  }
}

// Eight lanes copy each row, from `source` on. Rows that are not wanted become zeros.
template <int kDim>
__device__ __forceinline__ void copy_tile(uint8_t* tile, const char* source, int64_t stride,
                                          unsigned lane, Range wanted) {
  constexpr int kPitch = Storage<kDim>::kPitch;
  tile += lane / 8 * kPitch + lane % 8 * 16;
#pragma unroll
  for (int row = 0; row < kKeys; row += 4, source += 4 * stride) {
    const int own = row + lane / 8;
#pragma unroll
    for (int offset = 0; offset < 2 * kDim; offset += 128)
      ptx::cp_async_zfill(tile + row * kPitch + offset, source + offset,
                          own < wanted.begin || own >= wanted.end);
  }
  ptx::cp_async_commit_group();
}

// From the scores of a tile, as mma leaves them, to its weights and states in shared memory.
template <class T, int kDim>
__device__ __forceinline__ void store_weights(Storage<kDim>& memory, const Place& at,
                                              float (&scores)[4]) {
  const auto across_keys = [](float2 value, auto combine) {
#pragma unroll
    for (int distance = 4; distance < cuda::kWarpSize; distance *= 2) {
      value = {combine(value.x, __shfl_xor_sync(cuda::kAllLanes, value.x, distance)),
               combine(value.y, __shfl_xor_sync(cuda::kAllLanes, value.y, distance))};
    }
    return value;
  };
  const float2 top = across_keys(
      {fmaxf(fmaxf(scores[0], scores[2]), -FLT_MAX), fmaxf(fmaxf(scores[1], scores[3]), -FLT_MAX)},
      [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (int i = 0; i < 4; ++i)
    scores[i] = ptx::ex2_approx_ftz(scores[i] - (i % 2 == 0 ? top.x : top.y));
  memory.weights[at.warp][at.lane] = {
      ptx::movmatrix_trans(cuda::pack_half2<T>(scores[0], scores[1])),
      ptx::movmatrix_trans(cuda::pack_half2<T>(scores[2], scores[3]))};
  const float2 sum = across_keys({scores[0] + scores[2], scores[1] + scores[3]},
                                 [](float a, float b) { return a + b; });
  if (at.quad() == 0) memory.states[at.warp][at.quarter()] = {top.x, top.y, sum.x, sum.y};
}

// Sends the warp's columns to the block that has them.
template <int kDim, int kM16>
__device__ __forceinline__ void send_part(Storage<kDim>& memory, const Place& at,
                                          const Running<kM16>& own) {
  auto* part = memory.parts[at.warp - at.owner() + at.rank];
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
  const auto* parts = memory.parts + (at.warp - at.rank);
  if (ptx::elect_sync()) memory.arrived[at.warp].arrive_expect_tx((at.size - 1) * sizeof(*parts));
  __syncwarp();
  memory.arrived[at.warp].wait(0);
  const auto other = [&](int i) { return parts[at.rank ^ (i + 1)]; };
  float4 states[kWarps - 1];
#pragma unroll
  for (int i = 0; i < kWarps - 1; ++i)
    states[i] = i + 1 < at.size ? other(i)[0][at.lane] : float4{-INFINITY, -INFINITY};
  all.merge(states, [&](int i, int m16, float(&part)[4]) {
    const float4 four = i + 1 < at.size ? other(i)[1 + m16][at.lane] : float4{};
    part[0] = four.x, part[1] = four.y, part[2] = four.z, part[3] = four.w;
  });
}

// By the warp that owns the columns.
template <class T, int kDim, int kM16>
__device__ __forceinline__ void store_columns(const Params& p, Storage<kDim>& memory,
                                              const Place& at, Running<kM16>& all, bool is_bad) {
  const int head = at.first_head + 2 * at.quarter();  // and the next
  const int heads = at.heads - 2 * at.quarter();
  float sinks[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (p.sinks != nullptr && i < heads) sinks[i] = p.sinks[head + i];
  }
  if (at.size > 1) receive_parts(memory, at, all);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = i == 0 ? all.state.z : all.state.w;
    SoftmaxState softmax{(i == 0 ? all.state.x : all.state.y) * std::numbers::ln2_v<float>,
                         is_bad ? NAN : sum};
    float factor = p.sinks == nullptr ? 1 : softmax.add_sink(sinks[i]);
    factor *= softmax.row_sum == 0 ? 0 : ptx::rcp_approx_ftz(softmax.row_sum);
    const int64_t place = int64_t{at.sequence} * p.heads() + head + i;
    const int column = at.warp * 16 * kM16 + at.quad();
#pragma unroll
    for (int j = 0; j < 2 * kM16; ++j) {
      if (i < heads)
        static_cast<T*>(p.out)[place * kDim + column + 8 * j] =
            T(all.acc[j / 2][j % 2 * 2 + i] * factor);
    }
    if (i < heads && column == 0) p.lse[place] = softmax.row_max + __logf(softmax.row_sum);
  }
}

// With more registers it would not fit beside a GEMV's block.
template <class T, int kDim>
__global__ void __maxnreg__(96)
    decode_one_query(const __grid_constant__ Params p, const __grid_constant__ OneQuery plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  using Memory = Storage<kDim>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes);
  constexpr int kM16 = Memory::kM16;
  constexpr int kPieces = kDim / 32;  // of 16 bytes, that a lane has of a row
  auto& memory = *reinterpret_cast<Memory*>(shared);
  const Place at(p, plan);
  if (ptx::elect_sync()) {
    memory.arrived[at.warp].init(1);
    ptx::fence_mbarrier_init();
  }
  ptx::barrier_cluster_arrive();
  const bool has_tiles = at.warp < Memory::kTiles;
  const bool has_columns = at.warp * 16 * kM16 < kDim;
  const int own_key = (at.warp * at.size + at.rank) * kKeys;
  const int round_keys = Memory::kTiles * at.size * kKeys;
  const char* q =
      p.q.at(at.sequence, at.first_head + min(at.quad(), at.heads - 1)) + 16 * at.quarter();
  const uint32_t v_rows = ptx::shared_address(memory.values) +
                          (at.lane % 8 + at.lane / 16 * 8) * Memory::kPitch + at.lane / 8 % 2 * 16 +
                          at.warp * 32 * kM16;

  // The length and the page are read while the previous kernel runs. They seldom change, so the
  // keys are asked for before those have been read again.
  Walk walk(p, at.sequence, own_key);
  int page = has_tiles ? walk.page(p, at.sequence) : -1;
  if (p.sinks != nullptr) ptx::prefetch_l2(p.sinks + at.first_head);
  if (has_tiles) prefetch_tiles<kDim>(p, at, walk, round_keys);
  ptx::barrier_cluster_wait();
  cuda::pdl_trigger();

  Running<kM16> running;
#pragma unroll 1
  for (;;) {
    const int slot = walk.key % p.page_size + at.lane / 8;
    const char* k = p.k.at(max(page, 0), slot, at.kv_head) + at.lane % 8 * 16;
    const char* v = p.v.at(max(page, 0), slot, at.kv_head) + at.lane % 8 * 16;
    const Range wanted{walk.begin(p) - walk.key, walk.end - walk.key};
    cuda::pdl_wait();
    const int length = walk.length_of(p, at.sequence);
    bool has_changed = false;
    float d[2][4] = {};
    if (has_tiles) {
      uint4 queries[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) queries[i] = *reinterpret_cast<const uint4*>(q + 64 * i);
      const Range read = page < 0 ? Range{} : wanted;
      copy_tile<kDim>(memory.keys[at.warp][0], k, p.k.slot_stride, at.lane, read);
      copy_tile<kDim>(memory.values[at.warp][0], v, p.v.slot_stride, at.lane, read);
      has_changed = walk.page(p, at.sequence) != page;
      ptx::cp_async_wait_group<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const auto load = [&](int row) {
          return *reinterpret_cast<const uint4*>(
              &memory.keys[at.warp][row][16 * at.quarter() + 64 * i]);
        };
        const uint4 upper = load(at.quad());
        const uint4 lower = load(at.quad() + 8);
        ptx::mma<T>(d[0], {upper.x, lower.x, upper.y, lower.y}, queries[i].x, queries[i].y);
        ptx::mma<T>(d[1], {upper.z, lower.z, upper.w, lower.w}, queries[i].z, queries[i].w);
      }
    }
    if (has_changed || length != walk.end) [[unlikely]] {
      ptx::cp_async_wait_group<0>();
      __syncwarp();
      if (length != walk.end) walk = Walk(p, at.sequence, own_key);
      if (has_tiles) page = walk.page(p, at.sequence);
      continue;
    }

    if (has_tiles) {
      float scores[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = at.quad() + i / 2 * 8;
        const float score = (d[0][i] + d[1][i]) * (p.scale * std::numbers::log2e_v<float>);
        scores[i] = row < wanted.begin || row >= wanted.end ? -INFINITY : page < 0 ? NAN : score;
      }
      store_weights<T>(memory, at, scores);
    }
    const bool has_more = walk.key - own_key + round_keys < walk.end;
    walk.key += round_keys;
    if (has_more && has_tiles) page = walk.page(p, at.sequence);
    ptx::cp_async_wait_group<0>();
    __syncthreads();

    if (has_columns) {
      float4 states[Memory::kTiles];
#pragma unroll
      for (int tile = 0; tile < Memory::kTiles; ++tile)
        states[tile] = memory.states[tile][at.quarter()];
      running.merge(states, [&](int tile, int m16, float(&part)[4]) {
        uint32_t a[4];
        ptx::ldmatrix_x4_trans(a, v_rows + tile * sizeof(memory.values[0]) + 32 * m16);
        const uint2 b = memory.weights[tile][at.lane];
        ptx::mma<T>(part, a, b.x, b.y);
      });
    }
    if (!has_more) break;
    __syncthreads();
  }
  if (!has_columns) return;
  if (at.owner() != at.rank) return send_part(memory, at, running);
  store_columns<T>(p, memory, at, running, walk.end < 0);
}

}  // namespace

void launch_one_query(const Params& p, const Plan& plan, Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      if constexpr (kDim <= OneQuery::kMaxDim) {
        const OneQuery& own = plan.one_query;
        cuda::launch(decode_one_query<T, kDim>,
                     {.action = "flash_attention_paged",
                      .stream = stream,
                      .blocks = own.blocks,
                      .threads = kWarps * cuda::kWarpSize,
                      .shared_bytes = max<int>(sizeof(Storage<kDim>), OneQuery::kMinSharedBytes),
                      .cluster_size = 1 << own.size_log2,
                      .pdl = plan.pdl},
                     p, own);
      }
    });
  });
}

}  // namespace opkiln::kernels::attention
