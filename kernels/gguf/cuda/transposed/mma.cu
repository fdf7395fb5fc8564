// transposed/mainloop.cuh on mma.sync. The warps are two by four, with 48 rows and 64 columns each.

#include "kernels/gguf/cuda/transposed/mainloop.cuh"

namespace opkiln::kernels::gguf {
namespace {

template <class T>
class TransposedMma {
 public:
  static constexpr int kXRows = TransposedPlan::x_rows(false);
  static constexpr int kBuffers = 1;
  static constexpr int kStages = 2;

  __device__ __forceinline__ void start(const uint8_t* gradient, const uint8_t* weight, int rows) {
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

  __device__ void finish() {}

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

}  // namespace

void launch_mma_transposed(const TransposedParams& params, const TransposedPlan& plan,
                           const Gpu& gpu, Stream stream) {
  launch_transposed<TransposedMma>(params, plan, gpu, stream);
}

}  // namespace opkiln::kernels::gguf
