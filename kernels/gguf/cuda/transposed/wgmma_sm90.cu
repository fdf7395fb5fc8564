// transposed/mainloop.cuh on wgmma. Each warpgroup has 64 rows, and one step's products run while
// the warps dequantize the next.

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/gguf/cuda/transposed/mainloop.cuh"

namespace opkiln::kernels::gguf {
namespace {

template <class T>
class TransposedWgmma {
 public:
  static constexpr int kXRows = TransposedPlan::x_rows(true);
  static constexpr int kBuffers = 2;
  static constexpr int kStages = 4;

  __device__ TransposedWgmma() { ptx::wgmma_fence(acc_, a_); }

  __device__ __forceinline__ void start(const uint8_t* gradient, const uint8_t* weight, int rows) {
    if (ptx::uniform(threadIdx.x / ptx::kWarpgroupSize * acc_.kRows >= rows)) return;
#pragma unroll
    for (int k16 = 0; k16 < kStepRows / kK16; ++k16)
      load_gradient(a_[k16], gradient, first_row(), k16);
    const auto b = ptx::SmemDescriptor::transposed_smem_tiles(weight, kWeightTileBytes);
    ptx::wgmma_fence(acc_, a_);
#pragma unroll
    for (int k16 = 0; k16 < kStepRows / kK16; ++k16)
      ptx::wgmma<T, true>(acc_, a_[k16], b.descriptor(kK16 * k16 * cuda::kSmemTileRowBytes));
    ptx::wgmma_commit_group();
  }

  __device__ __forceinline__ void finish() {
    ptx::fence_proxy_async();
    ptx::wgmma_wait_group<0>(acc_, a_);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) const {
#pragma unroll
    for (int i = 0; i < acc_.kSize; i += 2)
      body(first_row() + acc_.row_of(i), i / 4, acc_.values[i], acc_.values[i + 1]);
  }

 private:
  __device__ static int first_row() { return threadIdx.x / cuda::kWarpSize * 16; }

  ptx::AccumulatorsOf<kTileK> acc_ = {};
  uint32_t a_[kStepRows / kK16][4] = {};
};

}  // namespace

void launch_wgmma_transposed(const TransposedParams& params, const TransposedPlan& plan,
                             const Gpu& gpu, Stream stream) {
  launch_transposed<TransposedWgmma>(params, plan, gpu, stream);
}

}  // namespace opkiln::kernels::gguf
