// Decode for few and short sequences of one query, in 16 bits. Such a call is all latency, and a
// warp takes about 3 ns for an instruction, so the way through it is kept short.
//
// A task is up to eight heads of a GQA group, as the columns of each mma. Its splits, a block each,
// take tiles of 16 keys in turn. In a round,
//
//   1. each warp has one tile, whose softmax weights it leaves in shared memory. It then starts to
//      copy its next K;
//   2. each warp has some columns of V, for all of the block's tiles. Then the next V follows.
//
// Last, each warp sends its columns to the one block of the cluster that merges and stores those.
// Without clusters they go through the workspace to a second launch.
//
// A lane holds the page of one round, so a plan may allow a block at most 32 rounds.

#include "kernels/attention/cuda/decode/one_query/columns.cuh"
#include "kernels/attention/cuda/decode/one_query/tiles.cuh"
#include "kernels/attention/cuda/launchers.h"
#include "kernels/attention/cuda/merge.cuh"
#include "kernels/cuda/launch.cuh"

namespace opkiln::kernels::attention {
namespace {

using namespace one_query;

// With more registers it would not fit beside a GEMV's block.
template <class T, int kDim>
__global__ void __maxnreg__(96)
    decode_one_query(const __grid_constant__ Params p, const __grid_constant__ OneQuery plan) {
  extern __shared__ __align__(16) uint8_t shared[];
  using Memory = Storage<kDim>;
  using Copy = TileCopy<kDim>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes);
  constexpr int kM16 = Memory::kM16;
  auto& memory = *reinterpret_cast<Memory*>(shared);
  const Place at(p, plan);
  if (plan.is_clustered) {
    if (ptx::elect_sync()) {
      memory.arrived[at.warp].init(1);
      ptx::fence_mbarrier_init();
    }
    ptx::barrier_cluster_arrive();
  }
  const bool has_tiles = Memory::kTiles == kWarps || at.warp < Memory::kTiles;
  const bool has_columns = at.warp * 16 * kM16 < kDim;
  const int own_key = (at.warp * at.splits + at.split) * kKeys;
  const int round_keys = Memory::kTiles * at.splits * kKeys;
  const char* q =
      p.q.at(at.sequence, at.first_head + min(at.quad(), at.heads - 1)) + 16 * at.quarter();
  uint8_t* const k_piece = ptx::non_uniform(shared + at.warp * sizeof(memory.keys[0])) +
                           at.lane / 8 * Memory::kPitch + at.lane % 8 * 16;
  const uint32_t v_rows = ptx::shared_address(memory.values) +
                          (at.lane % 8 + at.lane / 16 * 8) * Memory::kPitch + at.lane / 8 % 2 * 16 +
                          at.warp * 32 * kM16;
  const uint64_t policy = ptx::createpolicy(plan.reads_keys_once);

  // The length and the pages are read while the previous kernel runs. They seldom change, so the
  // keys are asked for before those have been read again.
  Walk walk(p, at.sequence, own_key);
  const int ahead = at.lane * round_keys;  // Lane r has the page of round r.
  Indices entry = walk.entry(p, at.sequence, ahead);
  const auto page_at = [&](Indices own) { return has_tiles ? walk.page(p, own[0], ahead) : -1; };
  int pages = page_at(entry);
  int page = __shfl_sync(cuda::kAllLanes, pages, 0);
  Copy copy(p, at, walk, page);  // Within the loop, ptxas would put this after the wait.
  if (p.sinks != nullptr) ptx::prefetch_l2(p.sinks + at.first_head);
  if (plan.is_clustered) {
    if (page >= 0) prefetch_tile<kDim>(p, at, walk.key, page);
    ptx::barrier_cluster_wait();
  }
  cuda::pdl_trigger();

  uint4 queries[kDim / 32];
#pragma unroll 1
  for (;;) {
    cuda::pdl_wait();
    if (has_tiles) {
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) queries[i] = *reinterpret_cast<const uint4*>(q + 64 * i);
      __syncwarp();  // or ptxas would ask for the queries last
      copy.template start<false>(p, k_piece, policy);
      copy.template start<true>(p, k_piece, policy);
    }
    const int length = walk.length_of(p, at.sequence);
    const int current = page_at(entry);
    if (__all_sync(cuda::kAllLanes, current == pages && length == walk.end)) [[likely]]
      break;
    ptx::cp_async_wait_group<0>();
    walk = Walk(p, at.sequence, own_key);
    entry = walk.entry(p, at.sequence, ahead);
    pages = page_at(entry);
    page = __shfl_sync(cuda::kAllLanes, pages, 0);
    copy = Copy(p, at, walk, page);
  }

  Running<kM16> running;
#pragma unroll 1
  for (int next_round = 1;; ++next_round) {
    const Range wanted = walk.wanted(p);
    const bool is_bad_page = page < 0;
    const bool has_more = walk.key - own_key + round_keys < walk.end;
    walk.key += round_keys;
    if (has_tiles) {
      float scores[4] = {};
      ptx::cp_async_wait_group<1>();
      __syncwarp();
      add_scores<T>(scores, memory, at, queries);
      if (has_more) {
        page = __shfl_sync(cuda::kAllLanes, pages, next_round);
        __syncwarp();
        Copy(p, at, walk, page).template start<false>(p, k_piece, policy);
      } else {
        ptx::cp_async_commit_group();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = at.quad() + i / 2 * 8;
        const float score = scores[i] * (p.scale * std::numbers::log2e_v<float>);
        scores[i] = row < wanted.begin || row >= wanted.end ? -INFINITY : is_bad_page ? NAN : score;
      }
      store_weights<T>(memory, at, scores);
    }
    ptx::cp_async_wait_group<1>();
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
    if (has_tiles) Copy(p, at, walk, page).template start<true>(p, k_piece, policy);
  }
  if (has_columns) finish<T>(p, plan, memory, at, running, walk.end < 0);
}

// A warp takes a head.
template <class T>
__global__ void __launch_bounds__(cuda::kWarpSize)
    merge_one_query(const __grid_constant__ Params p, const __grid_constant__ OneQuery plan) {
  merge_row<T, kWarps>(p, blockIdx.x, 1 << plan.splits_log2, [&](int split) {
    const int part = (blockIdx.x << plan.splits_log2) + split;
    return Part{plan.lse + part, plan.out + part * p.dim};
  });
}

}  // namespace

void launch_one_query(const Params& p, const Plan& plan, Stream stream) {
  const OneQuery& own = plan.one_query;
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    dispatch_dim(plan, [&]<int kDim>() {
      if constexpr (kDim <= OneQuery::kMaxDim) {
        cuda::launch(decode_one_query<T, kDim>,
                     {.action = "flash_attention_paged",
                      .stream = stream,
                      .blocks = own.blocks,
                      .threads = kWarps * cuda::kWarpSize,
                      .shared_bytes = max<int>(sizeof(Storage<kDim>), own.min_shared_bytes),
                      .cluster_size = own.is_clustered ? 1 << own.splits_log2 : 0,
                      .pdl = plan.pdl},
                     p, own);
      }
    });
    if (!own.leaves_parts()) return;
    cuda::launch(merge_one_query<T>,
                 {.action = "flash_attention_paged",
                  .stream = stream,
                  .blocks = p.batch * p.heads(),
                  .threads = cuda::kWarpSize},
                 p, own);
  });
}

}  // namespace opkiln::kernels::attention
