// Dequantizes Q4_K's split form. A thread makes eight values, which it stores at once where the
// rows' length allows.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/store.cuh"
#include "kernels/gguf/cuda/reader.cuh"
#include "kernels/gguf/formats/split_q4_k.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {
namespace {

using Format = SplitQ4_K;
using Pack = cuda::Pack<__half>;

constexpr int kThreads = 256;
constexpr int kBlockPacks = Format::kValues / Pack::kSize;
constexpr int kPacks = 4;  // for each thread, so that enough loads are in flight

template <class Format>
__global__ void __launch_bounds__(kThreads)
    dequantize_split(const SplitDequantizeParams p, const int64_t row_blocks) {
  const int64_t blocks = p.rows * row_blocks;
  const auto block_of = [](int i) {
    return ((int64_t{blockIdx.x} * kPacks + i) * kThreads + threadIdx.x) / kBlockPacks;
  };
  const unsigned first = threadIdx.x % kBlockPacks * Pack::kSize;

  Pack packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int64_t block = min(block_of(i), blocks - 1);
    Reader<Format, Share::kAdjacent> reader{p.packed + block * Format::kBytes, first % kK16 / 4};
    const ScaleMin scale_min = Format::scale_min(static_cast<const __half*>(p.scales)[block],
                                                 static_cast<const __half*>(p.mins)[block]);
    float values[Pack::kSize];
#pragma unroll
    for (int j = 0; j < Pack::kSize; j += 4, ++reader.quarter)
      decode<Format>(Format::quants(reader, first / kK16), scale_min, values + j);
    packs[i] = cuda::narrow<__half>(values);
  }

#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int64_t block = block_of(i);
    if (block >= blocks) return;
    const int64_t row = block < row_blocks ? 0 : block / row_blocks;
    const int64_t column = (block - row * row_blocks) * Format::kValues + first;
    __half* out = static_cast<__half*>(p.out) + row * p.columns + column;
    if (p.columns % Pack::kSize == 0 && column < p.columns) {
      ptx::st_global_v4(out, packs[i]);
      continue;
    }
#pragma unroll
    for (int j = 0; j < Pack::kSize; ++j) {
      if (column + j < p.columns) out[j] = packs[i].values[j];
    }
  }
}

}  // namespace

void run_cuda(const SplitDequantizeParams& params, Stream stream) {
  const int64_t row_blocks = ceil_div<int64_t>(params.columns, Format::kValues);
  cuda::launch(
      dequantize_split<Format>,
      {.action = "dequant_gguf_q4k",
       .stream = stream,
       .blocks = ceil_div<int64_t>(params.rows * row_blocks * kBlockPacks, kThreads * kPacks),
       .threads = kThreads},
      params, row_blocks);
}

}  // namespace opkiln::kernels::gguf
