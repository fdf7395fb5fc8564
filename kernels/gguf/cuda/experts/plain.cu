// The grouped product without tensor cores: for float32 and float64, and for sizes that the other
// kernels do not take. It serves both directions.
//
// A block has one group and 64 columns of its result. In each step it dequantizes a square of the
// weight into shared memory, a k16 for each thread, and a thread then adds to four results.

#include "kernels/cuda/launch.cuh"
#include "kernels/gguf/cuda/experts/launchers.h"
#include "kernels/gguf/cuda/look_up.cuh"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = kSide * kSide / kK16;
constexpr int kOwnRows = kPlainGroupRows * kSide / kThreads;

// The first `count` values of a k16.
__device__ __noinline__ void dequantize_k16(int type, const uint8_t* row, int k16, int count,
                                            float* values) {
  with_format(type, [&]<class Format>() {
    Reader<Format, Share::kAdjacent> reader{row, 0, global_codebook<Format>()};
    if constexpr (kIsQuantized<Format>) {
      const ScaleMin scale_min = scale_min_in<Format>(reader, k16 * kK16 / Format::kGroup);
#pragma unroll 1
      for (unsigned quarter = 0; quarter < 4; ++quarter) {
        const decltype(reader) own{row, quarter, reader.codebook};
        decode<Format>(quants_in<Format>(own, k16), scale_min, values + 4 * quarter);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) values[i] = reader.value(k16 * kK16 + i);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    plain_experts(const __grid_constant__ ExpertParams p, const int blocks_per_group) {
  using S = Compute<T>;
  __shared__ float weights[kSide][kSide + 1];
  __shared__ S inputs[kPlainGroupRows][kSide];
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (blockIdx.x / blocks_per_group >= p.groups.counts[0]) return;
  const moe::Group group = p.groups.lists[blockIdx.x / blocks_per_group];
  const int x_width = p.is_transposed ? p.rows : p.columns;
  const int out_width = p.is_transposed ? p.columns : p.rows;
  const int first_out = blockIdx.x % blocks_per_group * kSide;
  const int lane = threadIdx.x % kSide;
  const int first_row = threadIdx.x / kSide * kOwnRows;
  const ExpertMatrices& matrices = p.routed.first;
  const auto scale_of = [&](int row) -> S {
    return matrices.scale == nullptr ? 1 : matrices.scale[int64_t{group.expert} * p.rows + row];
  };

  S acc[kOwnRows] = {};
  for (int first_k = 0; first_k < x_width; first_k += kSide) {
    const int row = (p.is_transposed ? first_k : first_out) + threadIdx.x / 4;
    const int column = (p.is_transposed ? first_out : first_k) + threadIdx.x % 4 * kK16;
    float* values = weights[threadIdx.x / 4] + threadIdx.x % 4 * kK16;
    const int count = row < p.rows ? min(p.columns - column, kK16) : 0;
    for (int i = max(count, 0); i < kK16; ++i) values[i] = 0;
    if (count > 0) {
      dequantize_k16(
          p.routed.type,
          matrices.data + group.expert * p.routed.expert_stride + row * p.routed.row_stride,
          column / kK16, count, values);
    }
    for (int i = first_row; i < first_row + kOwnRows; ++i) {
      S value = 0;
      if (i < group.rows && first_k + lane < x_width) {
        const int place = group.first + i;
        const int64_t index =
            p.pairs_per_x_row == 0 ? place : p.groups.pairs[place] / p.pairs_per_x_row;
        value = S(static_cast<const T*>(p.x)[index * x_width + first_k + lane]);
        if (p.is_transposed) value *= scale_of(first_k + lane);
      }
      inputs[i][lane] = value;
    }
    __syncthreads();
    // A sum of its own for each step leaves few roundings of the size of the whole.
    S run[kOwnRows] = {};
#pragma unroll 8
    for (int k = 0; k < (first_row < group.rows ? kSide : 0); ++k) {
      const S weight = p.is_transposed ? weights[k][lane] : weights[lane][k];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) run[i] += weight * inputs[first_row + i][k];
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) acc[i] += run[i];
    __syncthreads();
  }

  const int column = first_out + lane;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    if (first_row + i >= group.rows || column >= out_width) break;
    const int place = group.first + first_row + i;
    if (!p.is_transposed) acc[i] *= scale_of(column);
    if (matrices.bias != nullptr)
      acc[i] += S(static_cast<const T*>(matrices.bias)[int64_t{group.expert} * p.rows + column]);
    const int64_t index = p.is_transposed ? p.groups.pairs[place] : place;
    static_cast<T*>(p.out)[index * out_width + column] = T(acc[i]);
  }
}

}  // namespace

void launch_plain_experts(const ExpertParams& p, const Gpu& gpu, Stream stream) {
  const int blocks = ceil_div(p.is_transposed ? p.columns : p.rows, kSide);
  cuda::Floats::dispatch_with_float64(p.dtype, [&]<class T>() {
    cuda::launch(plain_experts<T>,
                 {.action = "a product with experts",
                  .stream = stream,
                  .blocks = int64_t{blocks} * max_groups(p.pairs, p.experts, kPlainGroupRows),
                  .threads = kThreads,
                  .pdl = gpu.pdl},
                 p, blocks);
  });
}

}  // namespace opkiln::kernels::gguf
