// transposed/block.cuh on mma.sync. The warps are two by four, with 48 rows and 64 columns each.

#include "kernels/gguf/cuda/transposed/producer.cuh"
#include "kernels/gguf/cuda/transposed/store.cuh"

namespace opkiln::kernels::gguf {
namespace {

template <class T>
class TransposedMma {
 public:
  static constexpr int kThreads = kTransposedThreads;
  static constexpr int kXRows = TransposedPlan::x_rows(false);
  static constexpr int kBuffers = 1;
  static constexpr int kStages = 2;
  static constexpr bool kStoresMatrices = false;

  __device__ __forceinline__ void add(const uint8_t* gradient, const uint8_t* weight, int rows) {
    const int lane = threadIdx.x % cuda::kWarpSize;
    const uint32_t tile = ptx::shared_address(weight) + column_tile() * kWeightTileBytes;
#pragma unroll
    for (int k16 = 0; k16 < kStepRows / kK16; ++k16) {
      uint32_t b[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::ldmatrix_x4_trans(b[i],
                               tile + cuda::swizzled(16 * k16 + lane % 16, 2 * i + lane / 16));
#pragma unroll
      for (int m = 0; m < kM16; ++m) {
        if (first_row(m) >= rows) break;
        uint32_t a[4];
        load_gradient(a, gradient, first_row(m), k16);
#pragma unroll
        for (int n8 = 0; n8 < 8; ++n8)
          ptx::mma<T>(acc_[m][n8], a, b[n8 / 2][n8 % 2 * 2], b[n8 / 2][n8 % 2 * 2 + 1]);
      }
    }
  }

  // Calls `body(row, piece, first, second)` with this lane's two values in each 8 columns.
  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) const {
#pragma unroll
    for (int i = 0; i < kM16 * 16; ++i) {
      const float* four = acc_[i / 16][i / 2 % 8];
      body(first_row(i / 16) + i % 2 * 8 + threadIdx.x % cuda::kWarpSize / 4,
           8 * column_tile() + i / 2 % 8, four[i % 2 * 2], four[i % 2 * 2 + 1]);
    }
  }

 private:
  static constexpr int kM16 = kXRows / 32;

  __device__ static int column_tile() { return threadIdx.x / cuda::kWarpSize % 4; }
  __device__ static int first_row(int m) { return 32 * m + threadIdx.x / 128 * 16; }

  float acc_[kM16][8][4] = {};
};

template <class T, class Mma = TransposedMma<T>>
__global__ void __launch_bounds__(Mma::kThreads, 1)
    transposed_mma(const __grid_constant__ TransposedParams p,
                   const __grid_constant__ TransposedPlan plan) {
  extern __shared__ __align__(cuda::kSmemTileAlignment) uint8_t shared[];
  const TransposedMemory<Mma> memory{shared, plan.pitch};
  TransposedProducer<T, Mma>::prepare(p.weight.type, memory);
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const TransposedJob job(p, plan, Mma::kXRows);
  if (job.group.rows == 0) return;
  TransposedProducer<T, Mma> producer(p, plan, job, memory);
  producer.load(0);
  Mma mma;
#pragma unroll 1
  for (int step = 0; step < job.steps(); ++step) {
    const float scale = producer.scale_in(step);
    producer.load(step + 1);
    with_format(p.weight.type,
                [&]<class Format>() { producer.template dequantize<Format, 1>(step); });
    producer.apply_scale(step, scale);
    __syncthreads();
    mma.add(memory.gradient(step), memory.weight(step), job.group.rows);
    __syncthreads();
  }
  store_transposed<T>(p, plan, job, mma, shared);
}

}  // namespace

void launch_mma_transposed(const TransposedParams& params, const TransposedPlan& plan,
                           const Gpu& gpu, Stream stream) {
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    launch_transposed<TransposedMma<T>>(transposed_mma<T>, params, plan, gpu, stream);
  });
}

}  // namespace opkiln::kernels::gguf
