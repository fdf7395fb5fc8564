// mainloop.cuh on wgmma. The copy engine brings x, and the tensor cores work on one slab while the
// warps unpack the weights for the next.

#include "kernels/cuda/ptx/tensor_copy.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/gguf/cuda/launchers.h"
#include "kernels/gguf/cuda/gemm/mainloop.cuh"
#include "kernels/gguf/formats/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class T, int kRows>
class WgmmaEngine {
 public:
  static constexpr int kXRows = kRows;
  static constexpr int kSharedBytes = 227 * 1024;
  static constexpr int kLeastSlabs = 4;
  static constexpr int kRunsInFlight = 2;
  static constexpr int kCopiers = 1;

  using Source = CUtensorMap;
  static Source source_of(const Product& p) {
    return cuda::swizzled_tensor_map(
        p.x, {{p.weight.columns, 2, cuda::kSlabColumns}, {p.rows, 2 * p.x_stride, kXRows}});
  }

  __device__ static bool copies_x() { return ptx::is_elected(); }
  __device__ static void become_copier() { ptx::shrink_registers<56>(); }
  __device__ static void become_multiplier() { ptx::grow_registers<224>(); }

  __device__ static void copy_slab(const Product&, const Source& x, uint8_t* slab,
                                   int64_t first_row, int first_column, ptx::Barrier& filled) {
    filled.arrive_expecting(kXRows * cuda::kSlabRowBytes);
    ptx::copy_box(slab, x, first_column, first_row, filled);
  }

  template <class MakeLeft>
  __device__ __forceinline__ void add(const uint8_t* slab, int run, MakeLeft make_left) {
    uint32_t a[4];
    make_left(a);
    ptx::wgmma_begin();
    ptx::wgmma<T>(results_, a, ptx::Operand::slab(slab).descriptor(run * kRun * 2));
    ptx::wgmma_commit();
    ptx::wgmma_await<kRunsInFlight>();
  }

  __device__ void finish() { ptx::wgmma_await<0>(results_); }
  __device__ float result(int index) const { return results_.values[index]; }

 private:
  ptx::FragmentOf<kXRows> results_ = {};
};

}  // namespace

void launch_wgmma_tiles(const Product& product, const TilePlan& plan, const Gpu& gpu,
                        Stream stream) {
  Formats::dispatch(product.weight.type, [&]<class Format>() {
    cuda::Floats::dispatch_16_bit(product.dtype, [&]<class T>() {
      const auto launch = plan.x_rows == 32    ? launch_tiles<Format, T, WgmmaEngine<T, 32>>
                          : plan.x_rows == 64  ? launch_tiles<Format, T, WgmmaEngine<T, 64>>
                          : plan.x_rows == 128 ? launch_tiles<Format, T, WgmmaEngine<T, 128>>
                                               : launch_tiles<Format, T, WgmmaEngine<T, 256>>;
      launch(product, plan, gpu, stream);
    });
  });
}

}  // namespace opkiln::kernels::gguf
