// Dequantizes packed rows to dense ones. A warp takes a stretch of one row, and each thread makes
// 16 bytes of output at a time. The stretch passes through shared memory first, because its fields
// are too small and too poorly aligned to be read well from global memory.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/store.cuh"
#include "kernels/gguf/cuda/look_up.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/formats/formats.h"
#include "kernels/gguf/gguf.h"
#include "kernels/math/bits.h"

namespace opkiln::kernels::gguf {
namespace {

using cuda::kWarpSize;
using cuda::Pack;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
// Values for one warp. Fewer leave too few loads in flight; past 1 KB of them, the writes suffer.
template <class Format>
constexpr int kStretch = kIsQuantized<Format>&& Format::kBytes > Format::kValues ? 512 : 1024;

// The values from `first` on.
template <class Format, class T>
__device__ __forceinline__ Pack<T> dequantize_pack(const uint8_t* blocks, unsigned first) {
  Reader<Format, Share::kAdjacent> reader{blocks, first % kK16 / 4, global_codebook<Format>()};
  const ScaleMin scale_min = scale_min_in<Format>(reader, first / Format::kGroup);
  float values[Pack<T>::kSize];
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; i += 4, ++reader.quarter) {
    decode<Format>(quants_in<Format>(reader, first / kK16), scale_min, values + i);
  }
  return cuda::narrow<T>(values);
}

template <class Format, class T>
__device__ __forceinline__ void dequantize_blocks(const uint8_t* source, const uint8_t* end, T* out,
                                                  int count, int lane) {
  constexpr int kPitch =
      round_up(kStretch<Format> / Format::kValues * Format::kBytes + 16 - kAlignment<Format>, 16);
  __shared__ __align__(16) uint8_t stretches[kWarps][kPitch];
  uint8_t* stretch = stretches[threadIdx.x / kWarpSize];
  // The stretch is widened to multiples of 16 bytes. Where that would pass the tensor's end, its
  // last bytes go one to a lane.
  const int shift = shift_of<kAlignment<Format>>(source);
  const uint8_t* start = source - shift;
  const int bytes = shift + unsigned(count) / Format::kValues * Format::kBytes;
  const bool has_tail = kAlignment<Format> < 16 && start + bytes + 16 > end;
  const int in_pieces = has_tail ? bytes & ~15 : bytes;
#pragma unroll
  for (int at = 0; at < kPitch; at += kWarpSize * 16) {
    if (at + lane * 16 < in_pieces)
      ptx::cp_async(stretch + at + lane * 16, start + at + lane * 16, 16);
  }
  ptx::cp_async_commit_group();
  if (has_tail && in_pieces + lane < bytes) stretch[in_pieces + lane] = start[in_pieces + lane];
  ptx::cp_async_wait_group<0>();
  __syncwarp();

  // Counting whole blocks apart lets the steps share their shifts and offsets.
  constexpr int kSize = Pack<T>::kSize;
  const uint8_t* blocks = stretch + shift;
#pragma unroll
  for (int first = 0; first < kStretch<Format>; first += kWarpSize * kSize) {
    const Pack<T> pack = dequantize_pack<Format, T>(
        blocks + first / Format::kValues * Format::kBytes, first % Format::kValues + lane * kSize);
    if (first + lane * kSize < count) ptx::st_global_v4(out + first + lane * kSize, pack);
  }
}

// Rows of an unquantized format may have any length, so these go one by one.
template <class Format, class T>
__device__ __forceinline__ void convert(const uint8_t* source, T* out, int count, int lane) {
  const Reader<Format, Share::kAdjacent> row{source};
  float values[kStretch<Format> / kWarpSize];
#pragma unroll
  for (int i = 0; i < kStretch<Format> / kWarpSize; ++i)
    values[i] = row.value(min(i * kWarpSize + lane, count - 1));
#pragma unroll
  for (int i = 0; i < kStretch<Format> / kWarpSize; ++i) {
    if (i * kWarpSize + lane < count) out[i * kWarpSize + lane] = T(values[i]);
  }
}

template <class Format, class T>
__global__ void __launch_bounds__(kThreads)
    dequantize(const DequantizeParams p, const int64_t stretches_per_row,
               const uint8_t* const end) {
  cuda::pdl_wait();
  cuda::pdl_trigger();
  const int lane = threadIdx.x % kWarpSize;
  const int64_t stretch = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int64_t row = stretch < stretches_per_row ? 0 : stretch / stretches_per_row;
  if (row >= p.rows) return;
  const int64_t first = (stretch - row * stretches_per_row) * kStretch<Format>;
  const int count = min<int64_t>(kStretch<Format>, p.weight.columns - first);
  T* out = static_cast<T*>(p.out) + row * p.weight.columns + first;

  const int64_t source = p.source_of(row);
  if (source < 0) {
    for (int i = lane; i < count; i += kWarpSize) out[i] = T(math::kNan);
    return;
  }
  const uint8_t* blocks =
      p.weight.data + source * p.weight.row_stride + first / Format::kValues * Format::kBytes;
  if constexpr (kIsQuantized<Format>) {
    dequantize_blocks<Format>(blocks, end, out, count, lane);
  } else {
    convert<Format>(blocks, out, count, lane);
  }
}

}  // namespace

void run_cuda(const DequantizeParams& params, Stream stream) {
  Formats::dispatch(params.weight.type, [&]<class Format>() {
    DequantizeParams p = params;
    // Rows with no gaps are one long row, which leaves no warp half idle.
    if (!p.ids.is_given() &&
        p.weight.row_stride == p.weight.columns / Format::kValues * Format::kBytes) {
      p.weight.columns *= p.rows;
      p.rows = 1;
    }
    const int64_t stretches = ceil_div<int64_t>(p.weight.columns, kStretch<Format>);
    cuda::Floats::dispatch(p.dtype, [&]<class T>() {
      cuda::launch(dequantize<Format, T>,
                   {.action = "dequantizing a GGUF weight",
                    .stream = stream,
                    .blocks = ceil_div<int64_t>(p.rows * stretches, kWarps),
                    .threads = kThreads,
                    .pdl = current_gpu().pdl},
                   p, stretches, end_of<Format>(params.weight));
    });
  });
}

}  // namespace opkiln::kernels::gguf
