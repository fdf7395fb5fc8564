// Takes rows to their places before the experts' products, and adds them up from there afterwards.
// A thread has 16 bytes of a row, or one value where rows are not whole aligned packs.

#include "kernels/core/divisor.h"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/math/bits.h"
#include "kernels/moe/moe.h"

namespace opkiln::kernels::moe {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxTermWarps = 16;

// `blocks` are those of one row.
__global__ void __launch_bounds__(kThreads) gather_rows(const GatherParams p, const int blocks) {
  const int64_t row = blockIdx.x / blocks;
  const int packs = p.width / 8;
  const int pack = blockIdx.x % blocks * kThreads + threadIdx.x;
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (pack >= packs) return;
  const uint4 values = static_cast<const uint4*>(p.x)[row * packs + pack];
#pragma unroll 4
  for (int i = 0; i < p.pairs_per_row; ++i) {
    const int64_t place = p.places[row * p.pairs_per_row + i];
    if (place >= 0) static_cast<uint4*>(p.sorted)[place * packs + pack] = values;
  }
}

// Each warp has a term of the same 32 packs, so that all loads are on their way at once, and the
// first warp adds them up in order. This is for few rows, whose time is all latency.
template <class T>
__global__ void __launch_bounds__(kMaxTermWarps* cuda::kWarpSize)
    combine_few_rows(const CombineParams p, const Divisor blocks) {
  constexpr int kLanes = cuda::Pack<T>::kSize;
  using Values = cuda::Lanes<T, kLanes>;
  __shared__ float terms[kMaxTermWarps][kLanes][cuda::kWarpSize];
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int term = threadIdx.x / cuda::kWarpSize;
  const int row = int(blockIdx.x) / blocks;
  const int column = (int(blockIdx.x) % blocks * cuda::kWarpSize + lane) * kLanes;
  const bool is_pair = term < p.terms;
  const bool is_residual = term == p.terms;
  const void* rows = is_pair ? p.sorted : is_residual ? p.residual : p.shared;
  cuda::pdl_trigger();
  cuda::pdl_wait();
  const int place = is_pair           ? p.places[row * p.terms + term]
                    : rows == nullptr ? Groups::kSkipped
                                      : row;
  float weight = is_residual
                     ? 1
                     : *(is_pair ? static_cast<const float*>(p.weights) + row * p.terms + term
                                 : p.shared_logits + row);
  Values values = {};
  if (place >= 0 && column < p.width)
    values = Values::load(static_cast<const T*>(rows) + int64_t{place} * p.width + column);
  if (term > p.terms) weight = __fdividef(1, 1 + __expf(-weight));
  if (place == Groups::kInvalid) weight = math::kNan;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) terms[term][i][lane] = weight * values[i];
  __syncthreads();
  if (term > 0 || column >= p.width) return;
  float sums[kLanes] = {};
#pragma unroll 1
  for (int other = 0; other < blockDim.x / cuda::kWarpSize; ++other) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sums[i] += terms[other][i][lane];
  }
  Values::store(static_cast<T*>(p.out) + int64_t{row} * p.width + column, sums);
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) combine_rows(const CombineParams p, const int blocks) {
  using S = Compute<T>;
  using Values = cuda::Lanes<T, kLanes>;
  constexpr int kAtOnce = 4;
  const int64_t row = blockIdx.x / blocks;
  const int column = (blockIdx.x % blocks * kThreads + threadIdx.x) * kLanes;
  const auto load = [&](const void* rows, int64_t index) {
    return Values::load(static_cast<const T*>(rows) + index * p.width + column);
  };
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (column >= p.width || (p.fills_only && p.places[row] >= 0)) return;

  const Values residual = p.residual == nullptr ? Values{} : load(p.residual, row);
  const Values shared = p.shared == nullptr ? Values{} : load(p.shared, row);
  const float shared_logit = p.shared == nullptr ? 0 : p.shared_logits[row];
  S sums[kLanes] = {};
#pragma unroll 2
  for (int first = 0; first < p.terms; first += kAtOnce) {
    S weights[kAtOnce];
    Values values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t pair = row * p.terms + min(first + i, p.terms - 1);
      const int place = first + i < p.terms ? p.places[pair] : Groups::kSkipped;
      weights[i] = p.weights == nullptr ? 1 : static_cast<const S*>(p.weights)[pair];
      if (place == Groups::kInvalid) weights[i] = math::kNan;
      if (first + i >= p.terms) weights[i] = 0;
      values[i] = place >= 0 ? load(p.sorted, place) : Values{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kLanes; ++i)
      sums[i % kLanes] += weights[i / kLanes] * values[i / kLanes][i % kLanes];
  }
  const float shared_weight = 1 / (1 + expf(-shared_logit));
#pragma unroll
  for (int i = 0; i < kLanes; ++i) sums[i] += shared_weight * shared[i] + residual[i];
  Values::store(static_cast<T*>(p.out) + row * p.width + column, sums);
}

cuda::Launch launch_for(int64_t blocks, Stream stream) {
  return {.action = "moving the rows of experts",
          .stream = stream,
          .blocks = blocks,
          .threads = kThreads,
          .pdl = current_gpu().pdl};
}

}  // namespace

void run_cuda(const GatherParams& p, Stream stream) {
  const int blocks = ceil_div(p.width / 8, kThreads);
  cuda::launch(gather_rows, launch_for(int64_t{p.pairs / p.pairs_per_row} * blocks, stream), p,
               blocks);
}

void run_cuda(const CombineParams& p, Stream stream) {
  cuda::Floats::dispatch_with_float64(p.dtype, [&]<class T>() {
    constexpr int kPack = cuda::Pack<T>::kSize;
    const bool has_packs = p.width % kPack == 0 && cuda::is_pack_aligned(p.residual);
    if constexpr (sizeof(T) == 2) {
      const int warps = p.terms + 1 + (p.shared != nullptr);
      const int blocks = ceil_div(p.width, cuda::kWarpSize * kPack);
      cuda::Launch few = launch_for(int64_t{p.rows} * blocks, stream);
      few.threads = warps * cuda::kWarpSize;
      if (has_packs && p.weights != nullptr && warps <= kMaxTermWarps &&
          few.blocks <= 6 * current_gpu().sms)
        return cuda::launch(combine_few_rows<T>, few, p, Divisor(blocks));
    }
    const int blocks = ceil_div(p.width, kThreads * (has_packs ? kPack : 1));
    cuda::launch(has_packs ? combine_rows<T, kPack> : combine_rows<T, 1>,
                 launch_for(int64_t{p.rows} * blocks, stream), p, blocks);
  });
}

}  // namespace opkiln::kernels::moe
