// The gated delta rule as a recurrence, a token at a time, in float32. A step is bound by reading
// and writing the state once, and a small one by latency.
//
// The state's rows are independent. A block has 32 rows of one head in registers, which spreads
// even a few heads over all SMs. Each eight lanes have two rows:
//
//   columns    0-3   4-7  ...  28-31 | 32-35  ...
//   lane        0     1          7   |   0
//
// While the state is on its way, the first warp prepares q and k for all, and the last the gates.
// S k and S q are both taken with the old state, so that a token waits for one reduction alone.
//
// A brief launch that PDL starts early first warms up: it goes through a token's code and stores
// nothing, so that instructions, parameters and inputs are at hand when the previous kernel ends.

#include "kernels/core/divisor.h"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kLanes = 8;
constexpr int kRows = 2;
constexpr int kThreads = 128;
constexpr int kRowsPerBlock = kThreads / kLanes * kRows;
// For each SM. Twice as many, with half the registers each, are a tenth slower.
constexpr int kBlocks = 4;

using Four = Run<float, 4>;

struct Layout {
  Divisor blocks;  // for each head
  Divisor heads;
  Divisor key_heads;
  Divisor group;
  bool warms_up;
};

// kDim is the key size, padded.
template <int kDim>
struct Token {
  Four q[kDim / 4];  // with the scale
  Four k[kDim / 4];
  float qk;
  float decay;
  float beta;
};

// By a warp.
template <class T, int kDim>
__device__ __forceinline__ void prepare_keys(const DeltaParams& p, int token, int key_head,
                                             Token<kDim>& shared) {
  constexpr int kPacks = kDim / 4 / kWarpSize;
  const auto place_of = [](int pack) { return pack * kWarpSize + threadIdx.x; };
  Run<T, 4> q[kPacks];
  Run<T, 4> k[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int column = 4 * place_of(i);
    q[i] = Run<T, 4>::load(p.q.at(token, key_head) + column * sizeof(T), column < p.key_dim);
    k[i] = Run<T, 4>::load(p.k.at(token, key_head) + column * sizeof(T), column < p.key_dim);
  }
  const auto dot = [](const auto& a, const auto& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * kPacks; ++i) sum = fmaf(a[i / 4][i % 4], b[i / 4][i % 4], sum);
    return sum_over<kWarpSize>(sum);
  };
  const float sums[] = {dot(q, q), dot(k, k), dot(q, k)};
  const float q_unit = p.scale * (p.normalizes ? rsqrtf(sums[0] + p.epsilon) : 1);
  const float k_unit = p.normalizes ? rsqrtf(sums[1] + p.epsilon) : 1;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    shared.q[place_of(i)] = {q[i][0] * q_unit, q[i][1] * q_unit, q[i][2] * q_unit,
                             q[i][3] * q_unit};
    shared.k[place_of(i)] = {k[i][0] * k_unit, k[i][1] * k_unit, k[i][2] * k_unit,
                             k[i][3] * k_unit};
  }
  if (threadIdx.x == 0) shared.qk = sums[2] * q_unit * k_unit;
}

template <int kDim>
class StateRows {
 public:
  __device__ __forceinline__ StateRows(const DeltaParams& p, int head, int row)
      : p_(p),
        first_(p.state_of(0, head) + row * p.key_dim + 4 * lane()),
        columns_(row < p.value_dim ? p.key_dim - 4 * lane() : 0) {}

  // Zeros for a negative slot.
  __device__ __forceinline__ void load(int slot) {
    const int columns = slot < 0 ? 0 : columns_;
    for_each_pack(slot, [&](Four& own, float* place, int column) {
      own = Four::load(place, column < columns);
    });
  }
  __device__ __forceinline__ void store(int slot, bool is_real) {
    const int columns = is_real ? columns_ : 0;
    for_each_pack(slot, [&](Four& own, float* place, int column) {
      if (column < columns) own.store_global(place);
    });
  }

  // Returns the result of row `lane() % 2`.
  __device__ __forceinline__ float step(const Token<kDim>& token, float2 v) {
    float with_k[kRows] = {};
    float with_q[kRows] = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Four k = token.k[pack * kLanes + lane()];
      const Four q = token.q[pack * kLanes + lane()];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        with_k[i / 4] = fmaf(state_[i / 4][pack][i % 4], k[i % 4], with_k[i / 4]);
        with_q[i / 4] = fmaf(state_[i / 4][pack][i % 4], q[i % 4], with_q[i / 4]);
      }
    }
    const float decay = token.decay;
    float deltas[kRows];
    float results[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      deltas[row] = token.beta * fmaf(-decay, sum_over<kLanes>(with_k[row]), row == 0 ? v.x : v.y);
      results[row] = fmaf(decay, sum_over<kLanes>(with_q[row]), deltas[row] * token.qk);
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Four k = token.k[pack * kLanes + lane()];
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) {
        float& value = state_[i / 4][pack].values[i % 4];
        value = fmaf(deltas[i / 4], k[i % 4], decay * value);
      }
    }
    return lane() % 2 == 0 ? results[0] : results[1];
  }

 private:
  static constexpr int kPacks = kDim / 4 / kLanes;

  __device__ static int lane() { return threadIdx.x % kLanes; }

  template <class Body>
  __device__ __forceinline__ void for_each_pack(int slot, Body body) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float* own = first_ + slot * p_.slot_stride + row * p_.key_dim;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        body(state_[row][pack], own + 4 * kLanes * pack, 4 * kLanes * pack);
    }
  }

  const DeltaParams& p_;
  float* first_;
  int columns_;
  Four state_[kRows][kPacks];
};

// By one thread, while the previous kernel ends. A slot that it is still writing would only waste
// this.
__device__ __forceinline__ void prefetch(const DeltaParams& p, int index, int head, int first_row) {
#if __CUDA_ARCH__ >= 900
  const int slot = p.batch.start_of(index);
  if (slot < 0) return;
  const int rows = min(kRowsPerBlock, p.value_dim - first_row);
  ptx::cp_async_bulk_prefetch(p.state_of(slot, head) + first_row * p.key_dim,
                              rows * p.key_dim * sizeof(float), ptx::createpolicy(false));
#endif
}

// Before pdl_wait() the indices may be changing, so a warm-up's course does not depend on them.
template <class T, int kDim>
__device__ __forceinline__ void run_rows(const DeltaParams& p, int index, int head, int key_head,
                                         int row, bool is_real) {
  __shared__ Token<kDim> tokens[2];  // in turn, so that a token needs one barrier
  __shared__ Sequence sequence;
  const int own = row + threadIdx.x % kRows;
  const bool has_result = threadIdx.x % kLanes < kRows && row < p.value_dim;
  StateRows<kDim> state(p, head, row);
  const int initial_slot = p.batch.start_of(index);
  TokenRange range = p.batch.range_of(index);
  if (!is_real) range = {{min(index, p.batch.tokens - 1), min(index + 1, p.batch.tokens)}, true};
  const auto fill = [&](float value) {
#pragma unroll 1
    for (int token = range.tokens.begin; token < range.tokens.end && has_result; ++token)
      p.out_of<T>(token, head)[own] = T(value);
  };
  if (!range.is_valid) return;
  if (takes_chunks(p, range.tokens.size())) {
    if (const Sequence whole = p.batch.at(index); !whole.is_computed) fill(whole.filling);
    return;
  }
  state.load(is_real ? initial_slot : -1);
#pragma unroll 1
  for (int step = 0; step < range.tokens.size(); ++step) {
    const int token = range.tokens.begin + step;
    Token<kDim>& shared = tokens[step % 2];
    const auto v = Run<T, kRows>::load(p.v.at(token, head) + row * sizeof(T), row < p.value_dim);
    if (threadIdx.x < kWarpSize) prepare_keys<T>(p, token, key_head, shared);
    if (threadIdx.x == kThreads / 2 && step == 0) sequence = p.batch.at(index);
    if (threadIdx.x == kThreads - 1) {
      const Gates gates = p.gates_of<T>(token, head);
      shared.decay = gates.decay();
      shared.beta = gates.beta;
    }
    __syncthreads();
    if (is_real && !sequence.is_computed) return fill(sequence.filling);

    const float result = state.step(shared, {v[0], v[1]});
    if (step + 1 == range.tokens.size()) state.store(sequence.slot, is_real);
    if (step + 1 == sequence.checkpoint) state.store(sequence.checkpoint_slot, is_real);
    if (has_result && is_real) p.out_of<T>(token, head)[own] = T(result);
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, kBlocks)
    delta_rule_step(const __grid_constant__ DeltaParams p, const __grid_constant__ Layout layout) {
  cuda::pdl_trigger();
  const int task = static_cast<int>(blockIdx.x) / layout.blocks;
  const int index = task / layout.heads;
  const int head = task - index * layout.heads;
  const int key_head = p.is_tiled ? head % layout.key_heads : head / layout.group;
  const int row = ((blockIdx.x - task * layout.blocks) * kThreads + threadIdx.x) / kLanes * kRows;
  if (threadIdx.x == 0) prefetch(p, index, head, row);
#pragma unroll 1
  for (bool is_real = !layout.warms_up;; is_real = true) {
    if (is_real) cuda::pdl_wait();
    run_rows<T, kDim>(p, index, head, key_head, row, is_real);
    if (is_real) return;
    __syncthreads();
  }
}

}  // namespace

void launch_step(const DeltaParams& p, Stream stream) {
  const Gpu gpu = current_gpu();
  const int blocks_per_head = ceil_div(p.value_dim, kRowsPerBlock);
  const int64_t blocks = int64_t{p.batch.sequences} * p.value_heads * blocks_per_head;
  const bool is_brief = blocks <= kBlocks * gpu.sms;
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    cuda::launch(
        p.key_dim > 128 ? delta_rule_step<T, kMaxHeadDim> : delta_rule_step<T, 128>,
        {.action = "gated_delta_rule",
         .stream = stream,
         .blocks = blocks,
         .threads = kThreads,
         .pdl = gpu.pdl},
        p, Layout{blocks_per_head, p.value_heads, p.key_heads, p.group(), gpu.pdl && is_brief});
  });
}

}  // namespace opkiln::kernels::linear_attention
