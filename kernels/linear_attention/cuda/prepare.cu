// The part of the chunked gated delta rule that needs no state, for all chunks at once (the WY form
// of arXiv:2412.06464). With c the running sum of g within a chunk, and j <= i:
//
//   P_ij = exp(c_i - c_j) q_i . k_j
//   L_ij = exp(c_i - c_j) k_i . k_j beta_i      for j < i
//   T    = (I + L)^-1 diag(beta)
//
// Only differences of c are raised, so a strong decay underflows to 0 and nothing overflows.
//
// A block takes one key head of the chunks that start in a window of kChunk tokens. It normalizes q
// and k, but finds their products on tensor cores from the values as given, which are exact. Then a
// warp takes a value head, and each lane solves for a column of T by forward substitution, in
// float32.

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kWarps = 4;
// A decay below exp(-60) might as well be 0, and larger sums would lose the small terms' digits.
constexpr float kMinLogDecay = -60;

struct Shared {
  union {
    KeyRow rows[kChunk];
    alignas(16) float lower[kWarps][kChunk][kChunk];  // each warp's L, once the products are known
  };
  float products[2][kChunk][kChunk + 8];  // k . k and q . k
  float units[2][kChunk];                 // that normalize k and q
};

// Four lanes take a token.
template <class T>
__device__ __forceinline__ void load_keys(const DeltaParams& p, int key_head, Range chunk,
                                          Shared& shared) {
  constexpr int kPieces = kChunkDim / 8 / 4;
  const int row = threadIdx.x / 4;
  const int token = chunk.begin + row;
  const auto column_of = [](int piece) { return 8 * (4 * piece + threadIdx.x % 4); };
  Run<T, 8> pieces[2][kPieces];
#pragma unroll
  for (int i = 0; i < 2 * kPieces; ++i) {
    const int column = column_of(i % kPieces);
    pieces[i / kPieces][i % kPieces] =
        Run<T, 8>::load((i < kPieces ? p.k : p.q).at(token, key_head) + column * sizeof(T),
                        token < chunk.end && column < p.key_dim);
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i)
      squares = fmaf(pieces[which][i / 8][i % 8], pieces[which][i / 8][i % 8], squares);
    squares = sum_over<4>(squares);
    const float unit = p.normalizes && token < chunk.end ? rsqrtf(squares + p.epsilon) : 1;
    if (threadIdx.x % 4 == 0) shared.units[which][row] = unit;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = pieces[which][piece][i] * unit;
      const auto place = [&](Workspace::Keys& keys) {
        return reinterpret_cast<T*>(which == 0 ? keys.k : keys.q) + column_of(piece);
      };
      pieces[which][piece].store(place(shared.rows[row]));
      if (token < chunk.end)
        cuda::store_pack(place(*Workspace::keys(p, key_head, token)), cuda::narrow<T>(values));
    }
  }
}

// Each warp finds 16 rows of one of the two.
template <class T>
__device__ __forceinline__ void multiply_keys(Shared& shared) {
  const int lane = threadIdx.x % kWarpSize;
  const int which = threadIdx.x / kWarpSize / 2;
  const int first = threadIdx.x / kWarpSize % 2 * 16;
  const uint32_t own =
      by_columns(which == 0 ? shared.rows[first].k : shared.rows[first].q, sizeof(KeyRow));
  const uint32_t keys = by_rows(shared.rows[0].k, sizeof(KeyRow));
  float acc[kChunk / 8][4] = {};
#pragma unroll
  for (int k16 = 0; k16 < kChunkDim / 16; ++k16) {
    uint32_t a[4];
    ptx::ldmatrix_x4(a, own + 32 * k16);
#pragma unroll
    for (int n8 = 0; n8 < kChunk / 8; n8 += 2) {
      uint32_t b[4];
      ptx::ldmatrix_x4(b, keys + 8 * n8 * sizeof(KeyRow) + 32 * k16);
      ptx::mma<T>(acc[n8], a, b[0], b[1]);
      ptx::mma<T>(acc[n8 + 1], a, b[2], b[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    const int row = first + i % 2 * 8 + lane / 4;
    const int column = i / 2 * 8 + lane % 4 * 2;
    const float* pair = &acc[i / 2][i % 2 * 2];
    *reinterpret_cast<float2*>(&shared.products[which][row][column]) = {
        pair[0] * shared.units[which][row] * shared.units[0][column],
        pair[1] * shared.units[which][row] * shared.units[0][column + 1]};
  }
}

// Lane j has token j, and column j of each triangle.
template <class T>
__device__ __forceinline__ void solve(const DeltaParams& p, int head, Range chunk, Gates gates,
                                      Shared& shared) {
  const int j = threadIdx.x % kWarpSize;
  auto& lower = shared.lower[threadIdx.x / kWarpSize];
  Workspace::Solved* solved = Workspace::solved(p, head, chunk.begin);
  float sum = std::numbers::log2e_v<float> * ptx::max_nan(gates.log_decay, kMinLogDecay);
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
    sum += j >= distance ? earlier : 0;
  }
  const float total = __shfl_sync(kAllLanes, sum, chunk.size() - 1);
  if (j < chunk.size()) {
    *reinterpret_cast<float4*>(&solved[j].from_start) = {
        ptx::ex2_approx_ftz(sum), ptx::ex2_approx_ftz(total - sum), exp2f(total), 0};
  }

#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float decay = ptx::ex2_approx_ftz(__shfl_sync(kAllLanes, sum, i) - sum);
    lower[i][j] = __shfl_sync(kAllLanes, gates.beta, i) * decay * shared.products[0][i][j];
    if (i < chunk.size())
      reinterpret_cast<T*>(solved[i].p)[j] = T(j <= i ? decay * shared.products[1][i][j] : 0);
  }
  __syncwarp();

  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    column[i] = i == j ? gates.beta : 0;
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const auto four = Run<float, 4>::load(&lower[i][first]);
#pragma unroll
      for (int m = first; m < min(first + 4, i); ++m)
        column[i] = fmaf(-four[m - first], column[m], column[i]);
    }
    if (i < chunk.size()) reinterpret_cast<T*>(solved[i].t)[j] = T(column[i]);
  }
  __syncwarp();
}

template <class T>
__device__ __forceinline__ void prepare_chunk(const DeltaParams& p, int key_head, Range chunk,
                                              Shared& shared) {
  const int token = chunk.begin + threadIdx.x % kWarpSize;
  load_keys<T>(p, key_head, chunk, shared);
  __syncthreads();
  multiply_keys<T>(shared);
  __syncthreads();
#pragma unroll 1
  for (int member = threadIdx.x / kWarpSize; member < p.group(); member += kWarps) {
    const int head = p.value_head_of(key_head, member);
    solve<T>(p, head, chunk, token < chunk.end ? p.gates_of<T>(token, head) : Gates{}, shared);
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 6)
    delta_rule_prepare(const __grid_constant__ DeltaParams p) {
  __shared__ Shared shared;
  cuda::pdl_wait();
  const int start = blockIdx.x / p.key_heads * kChunk;
  for_each_sequence(
      p.batch, {start, start + kChunk},
      [&](const Sequence& sequence) { return is_chunked(p, sequence); },
      [&](const Sequence& sequence) {
#pragma unroll 1
        for (int is_later = 0; is_later < 2; ++is_later) {
          const Range part = is_later ? Range{sequence.checkpoint, sequence.length}
                                      : Range{0, sequence.checkpoint};
          const int step =
              part.begin + round_up(max(start - sequence.first - part.begin, 0), kChunk);
          if (step >= part.end || sequence.first + step >= start + kChunk) continue;
          prepare_chunk<T>(p, blockIdx.x % p.key_heads,
                           {sequence.first + step, sequence.first + end_of_chunk(sequence, step)},
                           shared);
        }
      });
}

}  // namespace

void launch_prepare(const DeltaParams& p, Stream stream) {
  cuda::Floats::dispatch_16_bit(p.dtype, [&]<class T>() {
    cuda::launch(delta_rule_prepare<T>,
                 {.action = "gated_delta_rule",
                  .stream = stream,
                  .blocks = int64_t{ceil_div(p.batch.tokens, kChunk)} * p.key_heads,
                  .threads = kWarps * kWarpSize,
                  .pdl = current_gpu().pdl},
                 p);
  });
}

}  // namespace opkiln::kernels::linear_attention
