// The depthwise causal convolution. A thread has kCount channels, and its block one of two jobs:
//
//   a sequence's head     its first width - 1 tokens, which need the state, and the new state
//   a window of tokens    those of them that are in no head, and so need x alone
//
// So one thread both reads and writes each part of the state, and a step is heads alone.

#include "kernels/linear_attention/cuda/common.cuh"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kThreads = 128;
// A longer window reads less of x twice, and takes more registers.
constexpr int kWindow = 16;

template <class T, int kWidth, int kCount>
class Channels {
 public:
  static constexpr int kKept = kWidth - 1;
  using Stored = Run<T, kCount>;
  using Floats = Run<float, kCount>;

  __device__ __forceinline__ Channels(const ConvParams& p, int first) : p_(p), first_(first) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      taps_[i] = Floats::load(p.weight + int64_t{first} * kWidth + i * kCount);
    bias_ = Floats::load(p.bias + first, p.bias != nullptr);
  }

  __device__ __forceinline__ void run_head(const Sequence& sequence) const {
    if (!sequence.is_computed) {
      for (int i = 0; i < sequence.length; ++i)
        store(sequence.first + i, [&](int) { return sequence.filling; });
      return;
    }
    Input head[2 * kKept];
    Input last[kKept];
    Input kept[kKept];
#pragma unroll
    for (int i = 0; i < 2 * kKept; ++i)
      head[i] = input(sequence, i - kKept, i - kKept < sequence.length);
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      last[i] = input(sequence, sequence.length - kKept + i, true);
      kept[i] = input(sequence, sequence.checkpoint - kKept + i, sequence.checkpoint > 0);
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (i < sequence.length) convolve(sequence.first + i, head + i);
      last[i].store(p_.state_row(sequence.slot, i) + first_);
      if (sequence.checkpoint > 0)
        kept[i].store(p_.state_row(sequence.checkpoint_slot, i) + first_);
    }
  }

  // `tokens` has a bit for each one from `start` on that is to be computed.
  __device__ __forceinline__ void run_window(int start, unsigned tokens) const {
    Stored inputs[kKept + kWindow];
#pragma unroll
    for (int i = 0; i < kKept + kWindow; ++i)
      inputs[i] = load_x(start + i - kKept, (tokens << kKept >> i & ((1 << kWidth) - 1)) != 0);
#pragma unroll
    for (int i = 0; i < kWindow; ++i) {
      if ((tokens >> i & 1) != 0) convolve(start + i, inputs + i);
    }
  }

 private:
  // One of the two is zeros. Keeping both lets all loads start before any has arrived.
  struct Input {
    Stored x;
    Floats old;

    __device__ __forceinline__ float operator[](int i) const { return x[i] + old[i]; }
    __device__ __forceinline__ void store(float* to) const {
      Floats sum;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum.values[i] = (*this)[i];
      sum.store_global(to);
    }
  };

  __device__ __forceinline__ Stored load_x(int token, bool exists) const {
    return Stored::load(static_cast<const T*>(p_.x) + token * p_.x_stride + first_, exists);
  }

  // A negative step is in the state.
  __device__ __forceinline__ Input input(const Sequence& sequence, int step, bool exists) const {
    return {load_x(sequence.first + step, exists && step >= 0),
            Floats::load(p_.state_row(sequence.initial_slot, step + kKept) + first_,
                         exists && step < 0 && sequence.initial_slot >= 0)};
  }

  template <class Values>
  __device__ __forceinline__ void convolve(int token, const Values* inputs) const {
    store(token, [&](int channel) {
      float sum = bias_[channel];
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) {
        const int place = channel * kWidth + tap;
        sum = fmaf(taps_[place / kCount][place % kCount], inputs[tap][channel], sum);
      }
      return p_.has_silu ? silu<T>(sum) : sum;
    });
  }

  template <class Result>
  __device__ __forceinline__ void store(int token, Result result) const {
    float results[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = result(i);
    Stored::rounded(results).store(static_cast<T*>(p_.out) + int64_t{token} * p_.channels + first_);
  }

  const ConvParams& p_;
  int first_;
  Floats taps_[kWidth];  // as they lie in memory
  Floats bias_;
};

template <class T, int kWidth, int kCount>
__global__ void __launch_bounds__(kThreads)
    causal_conv1d(const __grid_constant__ ConvParams p, const int blocks_per_job) {
  cuda::pdl_trigger();
  const int job = blockIdx.x / blocks_per_job;
  const int channel = (blockIdx.x % blocks_per_job * kThreads + threadIdx.x) * kCount;
  const bool exists = channel < p.channels;
  const bool is_head = job < p.batch.sequences;
  if (is_head && exists) {
    // While the previous kernel ends. A slot that it is still writing would only waste this.
    const int slot = p.batch.start_of(job);
    ptx::prefetch_l2(p.weight + int64_t{channel} * kWidth);
    for (int i = 0; i < kWidth - 1 && slot >= 0; ++i)
      ptx::prefetch_l2(p.state_row(slot, i) + channel);
  }
  cuda::pdl_wait();
  const Channels<T, kWidth, kCount> channels(p, exists ? channel : 0);
  if (is_head) {
    if (exists) channels.run_head(p.batch.at(job));
    return;
  }

  const int start = (job - p.batch.sequences) * kWindow;
  const auto before = [&](int token) { return (1u << min(max(token - start, 0), kWindow)) - 1; };
  unsigned tokens = 0;
  for_each_sequence(
      p.batch, {start, start + kWindow},
      [](const Sequence& sequence) { return sequence.is_computed && sequence.length >= kWidth; },
      [&](const Sequence& sequence) {
        tokens |= before(sequence.first + sequence.length) & ~before(sequence.first + kWidth - 1);
      });
  if (exists) channels.run_window(start, tokens);
}

template <class T, int kCount>
void launch_for(const ConvParams& p, Stream stream) {
  const int blocks_per_job = ceil_div(p.channels, kThreads * kCount);
  const int64_t windows = p.batch.length < p.width ? 0 : ceil_div(p.batch.tokens, kWindow);
  cuda::launch(p.width == 2   ? causal_conv1d<T, 2, kCount>
               : p.width == 3 ? causal_conv1d<T, 3, kCount>
                              : causal_conv1d<T, 4, kCount>,
               {.action = "causal_conv1d",
                .stream = stream,
                .blocks = (p.batch.sequences + windows) * blocks_per_job,
                .threads = kThreads,
                .pdl = current_gpu().pdl},
               p, blocks_per_job);
}

}  // namespace

void launch_conv(const ConvParams& p, Stream stream) {
  cuda::Floats::dispatch(p.dtype, [&]<class T>() {
    const bool is_aligned = (p.channels | p.x_stride | p.slot_stride | p.row_stride) % 4 == 0 &&
                            reinterpret_cast<uintptr_t>(p.x) % (4 * sizeof(T)) == 0 &&
                            cuda::is_pack_aligned(p.state);
    is_aligned ? launch_for<T, 4>(p, stream) : launch_for<T, 1>(p, stream);
  });
}

}  // namespace opkiln::kernels::linear_attention
