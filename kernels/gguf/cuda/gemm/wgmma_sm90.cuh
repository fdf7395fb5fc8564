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
  static constexpr int kMinSmemTiles = 4;
  static constexpr int kMmasInFlight = 2;
  static constexpr int kProducers = 1;

  using Source = CUtensorMap;
  static Source source_of(const GemmParams& p) {
    return cuda::swizzled_tensor_map(
        p.x, {{p.weight.columns, 2, cuda::kSmemTileColumns}, {p.rows, 2 * p.x_stride, kXRows}});
  }

  __device__ static bool copies_x() { return ptx::elect_sync(); }
  __device__ static void become_producer() { ptx::setmaxnreg_dec<56>(); }
  __device__ static void become_consumer() { ptx::setmaxnreg_inc<224>(); }

  __device__ static void copy_smem_tile(const GemmParams&, const Source& x, uint8_t* smem_tile,
                                        const GemmJob& job, int first_column, ptx::Mbarrier& full) {
    full.arrive_expect_tx(kXRows * cuda::kSmemTileRowBytes);
    ptx::cp_async_bulk_tensor_2d(smem_tile, x, first_column, job.first_x_row, full);
  }

  template <class MakeA>
  __device__ __forceinline__ void add(const uint8_t* smem_tile, int k16, MakeA make_a) {
    uint32_t a[4];
    make_a(a);
    ptx::wgmma_fence();
    ptx::wgmma<T>(acc_, a, ptx::SmemDescriptor::smem_tile(smem_tile).descriptor(k16 * kK16 * 2));
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<kMmasInFlight>();
  }

  __device__ void finish() { ptx::wgmma_wait_group<0>(acc_); }
  __device__ float result(int index) const { return acc_.values[index]; }

 private:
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
