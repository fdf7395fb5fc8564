// The GEMM on mma.sync, for sm_80 and later. One warp copies x, and every consumer warp reads all
// of it with ldmatrix.
#pragma once

#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/gguf/cuda/gemm/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {

template <class T, int kRows>
class MmaSync {
 public:
  static constexpr int kXRows = kRows;
  static constexpr int kSharedBytes = kPortableSharedBytes;
  static constexpr int kXStageTiles = 1;
  static constexpr int kMinXStages = 3;
  static constexpr int kBatch = 1;
  static constexpr int kBatchesInFlight = 1;
  static constexpr int kProducers = cuda::kWarpSize;

  struct Source {};
  static Source source_of(const GemmParams&) { return {}; }

  __device__ static void prefetch(Source) {}
  __device__ static bool copies_x() { return true; }
  __device__ static void become_producer() {}
  __device__ static void become_consumer() {}

  // Rows that x lacks stay as they are: each reaches only results that are not stored.
  __device__ static void copy_x(const GemmParams& p, Source, uint8_t* smem_tile, const GemmJob& job,
                                int first_column, ptx::Mbarrier& full) {
    const int lane = threadIdx.x % cuda::kWarpSize;
    const int column = first_column + lane % 8 * 8;
    const int bytes = column < p.weight.columns ? 16 : 0;
    const T* x = static_cast<const T*>(p.x) + (job.first_x_row + lane / 8) * p.x_stride + column;
#pragma unroll
    for (int row = 0; row < kXRows; row += 4, x += 4 * p.x_stride) {
      if (row + lane / 8 < job.x_rows)
        ptx::cp_async(smem_tile + cuda::swizzled(row + lane / 8, lane % 8), x, bytes);
    }
    full.cp_async_arrive();
  }

  template <class MakeA>
  __device__ __forceinline__ void add(const uint8_t* smem_tile, int k16, MakeA make_a) {
    const int lane = threadIdx.x % cuda::kWarpSize;
    uint32_t b[kXRows / 16][4];
#pragma unroll
    for (int i = 0; i < kXRows / 16; ++i) {
      ptx::ldmatrix_x4(b[i], ptx::shared_address(smem_tile) + 16 * i * cuda::kSmemTileRowBytes +
                                 cuda::swizzled(lane / 16 * 8 + lane % 8, 2 * k16 + lane / 8 % 2));
    }
    uint32_t a[4];
    make_a(a, 0);
#pragma unroll
    for (int i = 0; i < kXRows / 8; ++i)
      ptx::mma<T>(acc_ + 4 * i, a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
  }

  __device__ void finish() {}
  __device__ float result(int index) const { return acc_[index]; }

 private:
  float acc_[kXRows / 2] = {};
};

template <class Format>
void launch_mma_gemm(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu,
                     Stream stream) {
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    const auto launch = plan.x_rows == 32   ? launch_gemm<Format, T, MmaSync<T, 32>>
                        : plan.x_rows == 48 ? launch_gemm<Format, T, MmaSync<T, 48>>
                        : plan.x_rows == 64 ? launch_gemm<Format, T, MmaSync<T, 64>>
                        : plan.x_rows == 96 ? launch_gemm<Format, T, MmaSync<T, 96>>
                                            : launch_gemm<Format, T, MmaSync<T, 128>>;
    launch(params, plan, gpu, stream);
  });
}

}  // namespace opkiln::kernels::gguf
