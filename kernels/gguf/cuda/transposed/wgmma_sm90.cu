// transposed/block.cuh on wgmma. Two warpgroups are the producers, and two more have 64 rows of the
// gradient each. The fence before wgmma waits for its thread's cp.async copies, so one set of warps
// for both would wait for memory in every step.

#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/gguf/cuda/transposed/producer.cuh"
#include "kernels/gguf/cuda/transposed/store.cuh"

namespace opkiln::kernels::gguf {
namespace {

template <class T>
class TransposedWgmma {
 public:
  static constexpr int kThreads = 2 * kTransposedThreads;
  static constexpr int kXRows = TransposedPlan::x_rows(true);
  static constexpr int kBuffers = 2;
  static constexpr int kStages = 4;
  static constexpr bool kStoresMatrices = true;

  __device__ __forceinline__ void add(const uint8_t* gradient, const uint8_t* weight) {
    uint32_t a[kStepRows / kK16][4];
#pragma unroll
    for (int k16 = 0; k16 < kStepRows / kK16; ++k16)
      load_gradient(a[k16], gradient, first_row(), k16);
    const auto b = ptx::SmemDescriptor::transposed_smem_tiles(weight, kWeightTileBytes);
    ptx::fence_proxy_async();
    ptx::wgmma_fence(acc_[0], acc_[1], a);
#pragma unroll
    for (int i = 0; i < 2 * kStepRows / kK16; ++i) {
      const int offset = i % 2 * kWeightBufferBytes / 2 + i / 2 * kK16 * cuda::kSmemTileRowBytes;
      ptx::wgmma<T, true>(acc_[i % 2], a[i / 2], b.descriptor(offset));
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<0>(acc_[0], acc_[1], a);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) const {
#pragma unroll
    for (int i = 0; i < 2 * Half::kSize; i += 2) {
      const float* pair = acc_[i / Half::kSize].values + i % Half::kSize;
      body(first_row() + Half::row_of(i), i / 4, pair[0], pair[1]);
    }
  }

  // Of the warp.
  __device__ static int first_row() {
    return threadIdx.x % kTransposedThreads / cuda::kWarpSize * 16;
  }

 private:
  // ptxas refuses one product of the whole width, which needs more registers than a block of this
  // size starts with.
  using Half = ptx::AccumulatorsOf<kTileK / 2>;

  Half acc_[2] = {};
};

template <class T, class Mma>
__device__ __forceinline__ void produce(const TransposedParams& p, const TransposedPlan& plan,
                                        const TransposedJob& job, TransposedMemory<Mma> memory) {
  // A free buffer shows that the gradient of its last step is no longer needed either.
  constexpr int kAhead = Mma::kStages - Mma::kBuffers;
  TransposedProducer<T, Mma> producer(p, plan, job, memory);
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) producer.load(step);
  with_format(p.weight.type, [&]<class Format>() {
    typename TransposedMemory<Mma>::Pipeline::State state;
#pragma unroll 1
    for (int step = 0; step < job.steps(); ++step, state.advance()) {
      const float scale = producer.scale_in(step);
      memory.pipeline().producer_acquire(state);
      producer.load(step + kAhead);
      producer.template dequantize<Format, kAhead>(step);
      producer.apply_scale(step, scale);
      memory.pipeline().full[state.stage].arrive();
    }
  });
}

template <class T, class Mma>
__device__ __forceinline__ void consume(const TransposedParams& p, const TransposedPlan& plan,
                                        const TransposedJob& job, TransposedMemory<Mma> memory) {
  Mma mma;
  const bool has_rows = ptx::uniform(Mma::first_row() / 64 * 64 < job.group.rows);
  typename TransposedMemory<Mma>::Pipeline::State state;
#pragma unroll 1
  for (int step = 0; step < job.steps(); ++step, state.advance()) {
    memory.pipeline().consumer_wait(state);
    if (has_rows) mma.add(memory.gradient(step), memory.weight(step));
    memory.pipeline().consumer_release(state);
  }
  store_transposed<T>(p, plan, job, mma, memory.start);
}

template <class T, class Mma>
__global__ void __launch_bounds__(Mma::kThreads, 1)
    transposed_wgmma(const __grid_constant__ TransposedParams p,
                     const __grid_constant__ TransposedPlan plan) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t shared[];
  const TransposedMemory<Mma> memory{shared, plan.pitch};
  const bool is_producer = ptx::uniform(threadIdx.x < kTransposedThreads);
  memory.pipeline().init_by_block(kTransposedThreads, kTransposedThreads);
  if (is_producer) TransposedProducer<T, Mma>::prepare(p.weight.type, memory);
  __syncthreads();
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const TransposedJob job(p, plan, Mma::kXRows);
  if (job.group.rows == 0) return;
  if (is_producer) {
    ptx::setmaxnreg_dec<80>();
    produce<T>(p, plan, job, memory);
  } else {
    ptx::setmaxnreg_inc<176>();
    consume<T>(p, plan, job, memory);
  }
}

}  // namespace

void launch_wgmma_transposed(const TransposedParams& params, const TransposedPlan& plan,
                             const Gpu& gpu, Stream stream) {
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    using Mma = TransposedWgmma<T>;
    launch_transposed<Mma>(transposed_wgmma<T, Mma>, params, plan, gpu, stream);
  });
}

}  // namespace opkiln::kernels::gguf
