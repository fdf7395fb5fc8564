// The chunked gated delta rule's walk along a sequence, on mma.sync. With prepare.cu's T and P, and
// a token to each column of K, Q, V, U and O, a chunk is:
//
//   U = (V - S K * from_start) T^T
//   O = S Q * from_start + U P^T
//   S = S * whole + (U * to_end) K^T
//
// A warp keeps 16 rows of S in float32 accumulators, which it rounds only as an operand. Each
// result is the next product's A operand as it lies in registers, so warps share nothing but their
// loads. O takes V's place in shared memory, and leaves after the next chunk's barrier.
//
// A block has half of a head. It is bound by shared memory, which each warp reads whole.

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = 16 * kWarps;
constexpr int kStages = 3;
constexpr int kN8Tiles = kChunk / 8;

struct Stage {
  KeyRow keys[kChunk];
  Workspace::Solved solved[kChunk];
  uint16_t values[kChunk][kRows + 8];  // The padding avoids bank conflicts.
};
static_assert(kStages * sizeof(Stage) <= kPortableSharedBytes);

// 16 rows of S, whose layout is that of mma's result.
template <class T>
class WarpState {
 public:
  __device__ __forceinline__ void load(const DeltaParams& p, int slot, int head, int first_row) {
    for_each_pair(p, slot, head, first_row, [&](float* own, float2* stored, bool exists) {
      const float2 pair = exists && slot >= 0 ? *stored : float2{};
      own[0] = pair.x, own[1] = pair.y;
    });
  }
  __device__ __forceinline__ void store(const DeltaParams& p, int slot, int head, int first_row) {
    for_each_pair(p, slot, head, first_row, [](float* own, float2* stored, bool exists) {
      if (exists) *stored = {own[0], own[1]};
    });
  }

  __device__ __forceinline__ void advance(Stage& stage, float scale) {
    constexpr int kKeyPitch = sizeof(KeyRow);
    const int lane = threadIdx.x % kWarpSize;
    const int first = threadIdx.x / kWarpSize * 16;
    const auto token_of = [&](int n8, int i) { return 8 * n8 + lane % 4 * 2 + i % 2; };

    Tile with_k = {};
    Tile out = {};
    const uint32_t keys = by_rows(stage.keys[0].k, kKeyPitch);
    const uint32_t queries = by_rows(stage.keys[0].q, kKeyPitch);
#pragma unroll
    for (int k16 = 0; k16 < kChunkDim / 16; ++k16) {
      const Operand a = operand_of(state_ + 2 * k16);
#pragma unroll
      for (int n8 = 0; n8 < kN8Tiles; n8 += 2) {
        add<false>(with_k + n8, a, keys + 8 * n8 * kKeyPitch + 32 * k16);
        add<false>(out + n8, a, queries + 8 * n8 * kKeyPitch + 32 * k16);
      }
    }

#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; n8 += 2) {
      uint32_t pairs[4];
      ptx::ldmatrix_x4_trans(pairs, by_rows(&stage.values[8 * n8][first], sizeof(stage.values[0])));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int tile = n8 + i / 4;
        const float from_start = stage.solved[token_of(tile, i)].from_start;
        const float v = reinterpret_cast<const T*>(&pairs[i / 2])[i % 2];
        with_k[tile][i % 4] = fmaf(-from_start, with_k[tile][i % 4], v);
        out[tile][i % 4] *= from_start;
      }
    }
    Tile u = {};
    add_triangle(u, with_k, stage.solved[0].t);
    add_triangle(out, u, stage.solved[0].p);

    const float whole = stage.solved[0].whole;
#pragma unroll
    for (int i = 0; i < kChunkDim / 2; ++i) state_[i / 4][i % 4] *= whole;
#pragma unroll
    for (int i = 0; i < 4 * kN8Tiles; ++i)
      u[i / 4][i % 4] *= stage.solved[token_of(i / 4, i)].to_end;
#pragma unroll
    for (int k16 = 0; k16 < kChunk / 16; ++k16) {
      const Operand a = operand_of(u + 2 * k16);
      const uint32_t rows = by_columns(stage.keys[16 * k16].k, kKeyPitch);
#pragma unroll
      for (int n8 = 0; n8 < kChunkDim / 8; n8 += 2) add<true>(state_ + n8, a, rows + 16 * n8);
    }

    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kN8Tiles; ++i) {
      reinterpret_cast<T*>(stage.values[token_of(i / 4, i)])[first + i / 2 % 2 * 8 + lane / 4] =
          T(out[i / 4][i % 4] * scale);
    }
  }

 private:
  using Tile = float[kN8Tiles][4];  // 16 rows by a chunk's tokens
  struct Operand {
    uint32_t pairs[4];
  };

  __device__ __forceinline__ static Operand operand_of(const float (*two)[4]) {
    Operand a;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a.pairs[i] = cuda::pack_half2<T>(two[i / 2][i % 2 * 2], two[i / 2][i % 2 * 2 + 1]);
    return a;
  }

  // Adds to two n8 tiles the product with 16 x 16 values, which have a row for each k if kIsByK.
  template <bool kIsByK>
  __device__ __forceinline__ static void add(float (*two)[4], const Operand& a, uint32_t address) {
    uint32_t b[4];
    kIsByK ? ptx::ldmatrix_x4_trans(b, address) : ptx::ldmatrix_x4(b, address);
    ptx::mma<T>(two[0], a.pairs, b[0], b[1]);
    ptx::mma<T>(two[1], a.pairs, b[2], b[3]);
  }

  // sum += tile * triangle^T.
  __device__ __forceinline__ static void add_triangle(Tile& sum, const Tile& tile,
                                                      const uint16_t* triangle) {
    constexpr int kPitch = sizeof(Workspace::Solved);
#pragma unroll
    for (int k16 = 0; k16 < kChunk / 16; ++k16) {
      const Operand a = operand_of(tile + 2 * k16);
#pragma unroll
      for (int n8 = 2 * k16; n8 < kN8Tiles; n8 += 2)
        add<false>(sum + n8, a, by_rows(triangle, kPitch) + 8 * n8 * kPitch + 32 * k16);
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(const DeltaParams& p, int slot, int head,
                                                int first_row, Body body) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = first_row + threadIdx.x / kWarpSize * 16 + lane / 4;
    float* own = p.state_of(slot, head) + row * p.key_dim + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kChunkDim / 4; ++i) {
      body(&state_[i / 2][i % 2 * 2],
           reinterpret_cast<float2*>(own + i % 2 * 8 * p.key_dim + i / 2 * 8),
           i / 2 * 8 < p.key_dim && row + i % 2 * 8 < p.value_dim);
    }
  }

  float state_[kChunkDim / 8][4];
};

// A block's loads and stores. Of V and O, a thread has two pieces of one token's row, the same in
// both, so a stage is free for its next V as soon as the thread has taken its O.
template <class T>
class Traffic {
 public:
  using Piece = Run<T, 8>;

  __device__ __forceinline__ Traffic(const DeltaParams& p, int head, int first_row)
      : p_(p), head_(head), key_head_(p.key_head_of(head)), first_row_(first_row) {}

  // Zeros stand for the tokens that a chunk lacks.
  __device__ __forceinline__ void load(Stage& stage, Range chunk) const {
    constexpr int kThreads = kWarps * kWarpSize;
    constexpr int kKeyPieces = sizeof(Workspace::Keys) / 16;
    constexpr int kSolvedPieces = sizeof(Workspace::Solved) / 16;
    if (chunk.size() > 0) {
      const auto* keys =
          reinterpret_cast<const uint4*>(Workspace::keys(p_, key_head_, chunk.begin));
#pragma unroll
      for (int first = 0; first < kChunk * kKeyPieces; first += kThreads) {
        const int row = first / kKeyPieces + threadIdx.x / kKeyPieces;
        ptx::cp_async_zfill(reinterpret_cast<uint4*>(&stage.keys[row]) + threadIdx.x % kKeyPieces,
                            keys + first + threadIdx.x, row >= chunk.size());
      }
      const auto* solved =
          reinterpret_cast<const uint4*>(Workspace::solved(p_, head_, chunk.begin));
#pragma unroll
      for (int first = 0; first < kChunk * kSolvedPieces; first += kThreads) {
        if (const int i = first + threadIdx.x; i < kChunk * kSolvedPieces) {
          ptx::cp_async_zfill(reinterpret_cast<uint4*>(stage.solved) + i, solved + i,
                              i >= chunk.size() * kSolvedPieces);
        }
      }
#pragma unroll
      for (int piece = 0; piece < 2; ++piece) {
        ptx::cp_async_zfill(own(stage, piece),
                            p_.v.at(token_in(chunk), head_) + column_of(piece) * sizeof(T),
                            !has(chunk, piece));
      }
    }
    ptx::cp_async_commit_group();
  }

  __device__ __forceinline__ void store(Stage& stage, Range chunk) const {
    const Piece pieces[2] = {Piece::load(own(stage, 0)), Piece::load(own(stage, 1))};
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      if (has(chunk, piece))
        pieces[piece].store(p_.out_of<T>(token_in(chunk), head_) + column_of(piece));
    }
  }

 private:
  __device__ static int place_of(int piece) { return 8 * (piece * kWarps + threadIdx.x % kWarps); }
  __device__ static int token_in(Range chunk) { return chunk.begin + threadIdx.x / kWarps; }
  __device__ static uint16_t* own(Stage& stage, int piece) {
    return &stage.values[threadIdx.x / kWarps][place_of(piece)];
  }
  __device__ int column_of(int piece) const { return first_row_ + place_of(piece); }
  __device__ bool has(Range chunk, int piece) const {
    return token_in(chunk) < chunk.end && column_of(piece) < p_.value_dim;
  }

  const DeltaParams& p_;
  int head_;
  int key_head_;
  int first_row_;
};

template <class T>
__device__ __forceinline__ void walk(const DeltaParams& p, const Sequence& sequence, int head,
                                     int first_row, Stage* stages) {
  const auto after = [&](Range chunk) {
    return Range{chunk.end, sequence.first + end_of_chunk(sequence, chunk.end - sequence.first)};
  };
  Traffic<T> traffic(p, head, first_row);
  Range previous{sequence.first, sequence.first};
  Range chunk = after(previous);
  traffic.load(stages[0], chunk);
  traffic.load(stages[1], after(chunk));
  WarpState<T> state;
  state.load(p, sequence.initial_slot, head, first_row);
#pragma unroll 1
  for (int stage = 0;; stage = stage == kStages - 1 ? 0 : stage + 1) {
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
    Stage& oldest = stages[stage == 0 ? kStages - 1 : stage - 1];
    if (previous.size() > 0) traffic.store(oldest, previous);
    if (chunk.size() == 0) break;
    traffic.load(oldest, after(after(chunk)));
    state.advance(stages[stage], p.scale);
    if (chunk.end - sequence.first == sequence.checkpoint)
      state.store(p, sequence.checkpoint_slot, head, first_row);
    previous = chunk;
    chunk = after(chunk);
  }
  state.store(p, sequence.slot, head, first_row);
}

// The grid has a block for each part of each head `turns` times, and these take the chunked
// sequences in turn.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    delta_rule_chunked(const __grid_constant__ DeltaParams p, const int parts, const int turns) {
  extern __shared__ __align__(16) uint8_t shared[];
  cuda::pdl_wait();
  cuda::pdl_trigger();
  int to_skip = blockIdx.x / parts / p.value_heads;
  for_each_sequence(
      p.batch, {0, p.batch.tokens},
      [&](const Sequence& sequence) { return is_chunked(p, sequence); },
      [&](const Sequence& sequence) {
        if (to_skip-- > 0) return;
        to_skip = turns - 1;
        walk<T>(p, sequence, blockIdx.x / parts % p.value_heads, blockIdx.x % parts * kRows,
                reinterpret_cast<Stage*>(shared));
      });
}

}  // namespace

void launch_chunked(const DeltaParams& p, Stream stream) {
  const Gpu gpu = current_gpu();
  const int most = min(p.batch.sequences, p.batch.tokens / (kMaxStepTokens + 1));
  const int parts = ceil_div(p.value_dim, kRows);
  // More turns even out sequences of different lengths, and idle blocks each take a little time.
  const int turns = min(most, ceil_div(8 * gpu.sms, p.value_heads * parts));
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    cuda::launch(delta_rule_chunked<T>,
                 {.action = "gated_delta_rule",
                  .stream = stream,
                  .blocks = int64_t{turns} * p.value_heads * parts,
                  .threads = kWarps * kWarpSize,
                  .shared_bytes = kStages * sizeof(Stage),
                  .pdl = gpu.pdl},
                 p, parts, turns);
  });
}

}  // namespace opkiln::kernels::linear_attention
