// Entry points of rotary position embedding.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/core/dtype.h"
#include "kernels/kv_cache/kv_cache.h"

namespace opkiln::kernels::rope {

// Rotates each token's `heads` queries into `out`. Its keys are rotated too, if there are any, and
// go to the cache with its values.
struct Params {
  DType dtype;
  int64_t tokens;  // positive
  int heads;
  int dim;    // even and positive
  int pairs;  // that rotate; the rest of a head is copied
  bool is_interleaved;
  const void* frequencies;  // dense
  bool has_float64_frequencies;
  Indices positions;
  Vectors q;
  void* out;                   // dense and 16-byte aligned
  kv_cache::CacheWrite write;  // whose `heads` may be 0; on the CPU not to float8
  // The weights of an RMS norm for each query and key: dense and aligned. They are null unless
  // `can_normalize`.
  const void* q_norm;
  const void* k_norm;
  bool has_float32_norms;  // and otherwise of `dtype`
  bool normalizes_values;  // too, without a weight
  float epsilon;

  // Whether the CUDA kernel moves 16 bytes at a time.
  bool has_packs() const {
    const int pack = 16 / size_of(dtype);
    return dim % (2 * pack) == 0 && pairs % pack == 0 && q.is_aligned() && write.k.is_aligned() &&
           write.v.is_aligned() && write.k_cache.is_aligned() && write.v_cache.is_aligned();
  }
  // On CUDA, where a head's threads are a group of a warp's lanes.
  bool can_normalize() const {
    const unsigned threads = dim * size_of(dtype) / 32;
    return dtype != DType::kFloat64 && has_packs() && std::has_single_bit(threads) && threads <= 32;
  }

  // The angle over pi, from -1 to 1. In float32, a position of 100,000 would leave it 2 digits.
  OPKILN_HOST_DEVICE double half_turns(int64_t position, int pair) const {
    const double frequency = has_float64_frequencies ? static_cast<const double*>(frequencies)[pair]
                                                     : static_cast<const float*>(frequencies)[pair];
    const double turns = static_cast<double>(position) * (std::numbers::inv_pi / 2) * frequency;
    return 2 * (turns - std::rint(turns));
  }
};

template <class S>
OPKILN_HOST_DEVICE void rotate(S& first, S& second, S cosine, S sine) {
  const S old = first;
  first = old * cosine - second * sine;
  second = second * cosine + old * sine;
}

void run_cpu(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::rope
