// The gated delta rule as a recurrence, a token at a time, in float32. A step is bound by reading
// and writing the state once.
//
// The state's rows are independent. A block has some rows of one head in registers, or all of them
// if it applies the norm. Each half warp has four rows:
//
//   columns    0-3   4-7  ...  60-63 | 64-67  ...  124-127
//   lane        0     1         15   |   0           15
//
// S k and S q are both taken with the old state, so that a token waits for one reduction alone.

#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kLanes = 16;
constexpr int kRows = 4;
constexpr int kRowsPerWarp = kRows * kWarpSize / kLanes;
constexpr int kMaxWarps = kMaxHeadDim / kRowsPerWarp;
// Where no norm ties a head together. Small blocks spread a few heads over all SMs.
constexpr int kRowsPerSmallBlock = 32;

template <class T, int kPacks>
class StateRows {
 public:
  __device__ __forceinline__ StateRows(const DeltaParams& p, int head, int row)
      : p_(p), head_(head), row_(row) {}

  __device__ __forceinline__ void prefetch(int slot) const {
    for_each_pack(slot, [](int, int, float* place, bool exists) {
      if (exists && threadIdx.x % 2 == 0) ptx::prefetch_l2(place);
    });
  }
  __device__ __forceinline__ void load(int slot) {
    for_each_pack(slot, [&](int row, int pack, float* place, bool exists) {
      state_[row][pack] = Run<float, 4>::load(place, exists && slot >= 0);
    });
  }
  __device__ __forceinline__ void store(int slot) const {
    for_each_pack(slot, [&](int row, int pack, float* place, bool exists) {
      if (exists) state_[row][pack].store(place);
    });
  }

  __device__ __forceinline__ void step(int token, int key_head, float (&out)[kRows]) {
    Run<T, 4> q[kPacks];
    Run<T, 4> k[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = column_of(pack);
      q[pack] = Run<T, 4>::load(p_.q.at(token, key_head) + column * sizeof(T), column < p_.key_dim);
      k[pack] = Run<T, 4>::load(p_.k.at(token, key_head) + column * sizeof(T), column < p_.key_dim);
    }
    const auto v =
        Run<T, kRows>::load(p_.v.at(token, head_) + row_ * sizeof(T), row_ < p_.value_dim);
    const auto [log_decay, beta] = p_.gates_of<T>(token, head_);
    const float decay = expf(log_decay);

    const auto dot = [](const auto& a, const auto& b) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 4 * kPacks; ++i) sum = fmaf(a[i / 4][i % 4], b[i / 4][i % 4], sum);
      return sum_over<kLanes>(sum);
    };
    const float q_unit = p_.scale * (p_.normalizes ? rsqrtf(dot(q, q) + p_.epsilon) : 1);
    const float k_unit = p_.normalizes ? rsqrtf(dot(k, k) + p_.epsilon) : 1;
    const float qk = dot(q, k);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float delta = k_unit * beta * (v[row] - decay * k_unit * dot(state_[row], k));
      out[row] = q_unit * fmaf(decay, dot(state_[row], q), delta * qk);
#pragma unroll
      for (int i = 0; i < 4 * kPacks; ++i) {
        float& value = state_[row][i / 4].values[i % 4];
        value = fmaf(delta, k[i / 4][i % 4], decay * value);
      }
    }
  }

 private:
  __device__ static int column_of(int pack) { return 4 * (pack * kLanes + threadIdx.x % kLanes); }

  template <class Body>
  __device__ __forceinline__ void for_each_pack(int slot, Body body) const {
    float* first = p_.state_of(slot, head_) + row_ * p_.key_dim;
#pragma unroll
    for (int i = 0; i < kRows * kPacks; ++i) {
      const int column = column_of(i % kPacks);
      body(i / kPacks, i % kPacks, first + i / kPacks * p_.key_dim + column,
           column < p_.key_dim && row_ < p_.value_dim);
    }
  }

  const DeltaParams& p_;
  int head_;
  int row_;
  Run<float, 4> state_[kRows][kPacks];
};

// The RMS norm's factor, by the whole block. Successive calls take `sums` in turn.
__device__ __forceinline__ float norm_factor(const DeltaParams& p, const float (&out)[kRows],
                                             float (&sums)[kMaxWarps]) {
  float sum = 0;
#pragma unroll
  for (const float value : out) sum = fmaf(value, value, sum);
  sum += __shfl_xor_sync(kAllLanes, sum, kLanes);
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = sum_over<kWarpSize>(lane < blockDim.x / kWarpSize ? sums[lane] : 0);
  return rsqrtf(__fdividef(sum, p.value_dim) + p.epsilon);
}

template <class T, int kPacks>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    delta_rule_step(const __grid_constant__ DeltaParams p, const unsigned blocks_per_head) {
  __shared__ float sums[2][kMaxWarps];
  cuda::pdl_trigger();
  const unsigned task = blockIdx.x / blocks_per_head;
  const int index = task / p.value_heads;
  const int head = task % p.value_heads;
  const int key_head = p.key_head_of(head);
  const int row = (blockIdx.x % blocks_per_head * blockDim.x + threadIdx.x) / kLanes * kRows;
  StateRows<T, kPacks> state(p, head, row);
  // While the previous kernel ends. A slot that it is still writing would only waste this.
  if (const Sequence guess = p.batch.at(index); guess.is_computed && guess.initial_slot >= 0)
    state.prefetch(guess.initial_slot);
  cuda::pdl_wait();

  const Sequence sequence = p.batch.at(index);
  if (is_chunked(p, sequence)) return;
  // Of each four rows' results, the first four lanes store one each.
  const int own = row + threadIdx.x % kLanes;
  const bool stores = threadIdx.x % kLanes < kRows && row < p.value_dim;
  if (!sequence.is_computed) {
    for (int step = 0; step < sequence.length && stores; ++step)
      p.out_of<T>(sequence.first + step, head)[own] = T(sequence.filling);
    return;
  }
  state.load(sequence.initial_slot);
  const bool is_gated = p.norm_weight != nullptr;
#pragma unroll 1
  for (int step = 0; step < sequence.length; ++step) {
    const int token = sequence.first + step;
    const auto z = Run<T, 1>::load(p.z.at(token, head) + own * sizeof(T), is_gated && stores);
    const auto weight = Run<float, 1>::load(p.norm_weight + own, is_gated && stores);
    float out[kRows];
    state.step(token, key_head, out);
    if (step + 1 == sequence.length) state.store(sequence.slot);
    if (step + 1 == sequence.checkpoint) state.store(sequence.checkpoint_slot);
    float result = out[0];
#pragma unroll
    for (int i = 1; i < kRows; ++i) result = own == row + i ? out[i] : result;
    if (is_gated) result *= norm_factor(p, out, sums[step % 2]) * weight[0] * silu<T>(z[0]);
    if (stores) p.out_of<T>(token, head)[own] = T(result);
  }
}

}  // namespace

void launch_step(const DeltaParams& p, Stream stream) {
  const bool is_whole = p.norm_weight != nullptr;
  const int rows = is_whole ? p.value_dim : min(p.value_dim, kRowsPerSmallBlock);
  const int blocks_per_head = ceil_div(p.value_dim, rows);
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    cuda::launch(p.key_dim <= 8 * kLanes ? delta_rule_step<T, 2> : delta_rule_step<T, 4>,
                 {.action = "gated_delta_rule",
                  .stream = stream,
                  .blocks = int64_t{p.batch.sequences} * p.value_heads * blocks_per_head,
                  .threads = rows / kRowsPerWarp * kWarpSize,
                  .pdl = current_gpu().pdl},
                 p, unsigned(blocks_per_head));
  });
}

}  // namespace opkiln::kernels::linear_attention
