// The GEMM on wgmma. TMA brings x, and the tensor cores work on one shared-memory tile while
// the warps dequantize the weights for the next.
#pragma once

#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/gguf/cuda/gemm/mainloop.cuh"
#include "kernels/gguf/cuda/launchers.h"

namespace opkiln::kernels::gguf {

template <class T, int kRows>
class Wgmma {
 public:
  static constexpr int kXRows = kRows;
  static constexpr int kSharedBytes = 227 * 1024;
  // Barriers and fences cost instructions, which set the pace unless the tile is wide.
  static constexpr int kXStageTiles = min(4, 256 / kXRows);
  static constexpr int kMinXStages = kXStageTiles == 1 ? 4 : 3;
  static constexpr int kBatch = kXRows < 256 ? 4 : 1;  // k16s between fences
  static constexpr int kBatchesInFlight = kBatch == 1 ? 2 : 1;
  static constexpr int kProducers = 1;

  using Source = CUtensorMap;
  static Source source_of(const GemmParams& p) {
    return cuda::swizzled_tensor_map(
        p.x, {{p.weight.columns, 2, cuda::kSmemTileColumns}, {p.rows, 2 * p.x_stride, kXRows}});
  }

  __device__ static void prefetch(const Source& x) { ptx::prefetch_tensormap(x); }
  __device__ static bool copies_x() { return ptx::elect_sync(); }
  __device__ static void become_producer() { ptx::setmaxnreg_dec<56>(); }
  __device__ static void become_consumer() { ptx::setmaxnreg_inc<224>(); }

  __device__ static void copy_x(const GemmParams&, const Source& x, uint8_t* stage,
                                const GemmJob& job, int first_column, ptx::Mbarrier& full) {
    full.arrive_expect_tx(kXStageTiles * kSmemTileBytes);
#pragma unroll
    for (int i = 0; i < kXStageTiles; ++i) {
      ptx::cp_async_bulk_tensor_2d(stage + i * kSmemTileBytes, x,
                                   first_column + i * cuda::kSmemTileColumns, job.first_x_row,
                                   full);
    }
  }

  template <class MakeA>
  __device__ __forceinline__ void add(const uint8_t* stage, int first_k16, MakeA make_a) {
    uint32_t a[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) make_a(a[i], i);
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) ptx::make_opaque(a[i / 4][i % 4]);
    ptx::wgmma_fence();
#pragma unroll
    for (int k16 = first_k16; k16 < first_k16 + kBatch; ++k16) {
      const int offset = k16 / kK16PerSmemTile * kSmemTileBytes + k16 % kK16PerSmemTile * kK16 * 2;
      ptx::wgmma<T>(acc_, a[k16 - first_k16],
                    ptx::SmemDescriptor::smem_tile(stage).descriptor(offset));
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<kBatchesInFlight>();
  }

  __device__ void finish() { ptx::wgmma_wait_group<0>(acc_); }
  __device__ float result(int index) const { return acc_.values[index]; }

 private:
  static constexpr int kSmemTileBytes = kXRows * cuda::kSmemTileRowBytes;

  // Starting from the bias instead makes ptxas serialize the wgmmas.
  ptx::AccumulatorsOf<kXRows> acc_ = {};
};

template <class Format>
void launch_wgmma_gemm(const GemmParams& params, const GemmPlan& plan, const Gpu& gpu,
                       Stream stream) {
  cuda::Floats::dispatch_16_bit(params.dtype, [&]<class T>() {
    const auto launch = plan.x_rows == 32    ? launch_gemm<Format, T, Wgmma<T, 32>>
                        : plan.x_rows == 64  ? launch_gemm<Format, T, Wgmma<T, 64>>
                        : plan.x_rows == 128 ? launch_gemm<Format, T, Wgmma<T, 128>>
                                             : launch_gemm<Format, T, Wgmma<T, 256>>;
    launch(params, plan, gpu, stream);
  });
}

}  // namespace opkiln::kernels::gguf
