// Cross entropy, with a block for each row: an online softmax, and then a pass for the gradient.

#include <cub/block/block_reduce.cuh>

#include "kernels/cross_entropy/cross_entropy.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::cross_entropy {
namespace {

constexpr int kThreads = 512;
constexpr int kAtOnce = 8;  // logits that a thread has on their way

template <class S>
struct Softmax {
  S row_max = std::numeric_limits<S>::lowest();
  S row_sum = 0;

  __device__ friend Softmax operator+(Softmax a, Softmax b) {
    const S larger = fmax(a.row_max, b.row_max);
    return {larger, a.row_sum * exp(a.row_max - larger) + b.row_sum * exp(b.row_max - larger)};
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) cross_entropy(const Params p) {
  using S = Compute<T>;
  using Reduce = cub::BlockReduce<Softmax<S>, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ S totals[2];
  const int classes = p.classes;
  const S* row = static_cast<const S*>(p.logits) + int64_t{blockIdx.x} * classes;
  T* gradient = static_cast<T*>(p.gradient) + int64_t{blockIdx.x} * classes;
  S& loss = static_cast<S*>(p.losses)[blockIdx.x];
  const int64_t label = p.labels[blockIdx.x];
  if (label == p.ignored_label || label < 0 || label >= classes) {
    const S filling = label == p.ignored_label ? 0 : NAN;
    if (threadIdx.x == 0) loss = filling;
    for (int i = threadIdx.x; p.gradient != nullptr && i < classes; i += kThreads)
      gradient[i] = T(filling);
    return;
  }
  const S cap = p.softcap;
  const auto capped = [&](S logit) { return cap > 0 ? cap * tanh(logit / cap) : logit; };
  const auto for_each_batch = [&](auto body) {
    for (int first = threadIdx.x; first < classes; first += kAtOnce * kThreads) {
      S logits[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) logits[i] = row[min(first + i * kThreads, classes - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        logits[i] = first + i * kThreads < classes ? capped(logits[i]) : -INFINITY;
      body(first, logits);
    }
  };

  Softmax<S> own;
  for_each_batch([&](int /*first*/, const S(&logits)[kAtOnce]) {
    Softmax<S> batch;
#pragma unroll
    for (const S logit : logits) batch.row_max = fmax(batch.row_max, logit);
#pragma unroll
    for (const S logit : logits) batch.row_sum += exp(logit - batch.row_max);
    own = own + batch;
  });
  const Softmax<S> all = Reduce(storage).Reduce(own, [](auto a, auto b) { return a + b; });
  if (threadIdx.x == 0) {
    // A row with no finite logit has a sum of 0.
    totals[0] = all.row_max;
    totals[1] = all.row_sum > 0 ? all.row_sum : NAN;
    loss = log(totals[1]) + (all.row_max - capped(row[label]));
  }
  if (p.gradient == nullptr) return;
  __syncthreads();
  const S row_max = totals[0];
  const S normalizer = 1 / totals[1];
  for_each_batch([&](int first, const S(&logits)[kAtOnce]) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int place = first + i * kThreads;
      const S ratio = cap > 0 ? logits[i] / cap : 0;
      const S slope = (1 - ratio * ratio) * S(p.gradient_scale);
      if (place < classes)
        gradient[place] = T((exp(logits[i] - row_max) * normalizer - (place == label)) * slope);
    }
  });
}

}  // namespace

void run_cuda(const Params& p, Stream stream) {
  cuda::Floats::dispatch_with_float64(p.gradient_dtype, [&]<class T>() {
    cuda::launch(
        cross_entropy<T>,
        {.action = "gguf_cross_entropy", .stream = stream, .blocks = p.rows, .threads = kThreads},
        p);
  });
}

}  // namespace opkiln::kernels::cross_entropy
