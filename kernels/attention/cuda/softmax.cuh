// The online softmax of a warp's 16 rows, in the layout of mma accumulators: lane 4 * g + t has
// rows g and g + 8, and its value i is in column i / 4 * 8 + 2 * t + i % 2 of the half i / 2 % 2.
#pragma once

#include <cfloat>
#include <numbers>

#include "kernels/attention/sequence.h"
#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::attention {

__device__ __forceinline__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int offset_of(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ int row_of_half(int half) {
  return threadIdx.x % cuda::kWarpSize / 4 + 8 * half;
}

template <class Combine>
__device__ __forceinline__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(cuda::kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(cuda::kAllLanes, value, 2));
}

// Turns products of q and k into scores. A positive scale commutes with the maximum, so unless
// there is a cap it is left for the exponential to apply.
class Scoring {
 public:
  __device__ Scoring(const Params& p, float key_scale) : p_(p), scale_(p.scale * key_scale) {}

  // What a score is multiplied by to give a power of two.
  __device__ float unit() const { return std::numbers::log2e_v<float> * (defers() ? scale_ : 1); }

  template <int kCount>
  __device__ __forceinline__ void apply(float (&scores)[kCount]) const {
    if (defers()) return;
    const float scale = p_.softcap > 0 ? scale_ / p_.softcap : scale_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= scale;
    if (p_.softcap == 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = p_.softcap * tanhf(scores[i]);
  }

  __device__ bool defers() const { return p_.softcap == 0 && scale_ > 0; }

 private:
  const Params& p_;
  const float scale_;
};

template <bool kIsFloat8>
__device__ __forceinline__ float scale_of(const Cache& cache, const Task& task) {
  return kIsFloat8 ? cache.scale(task.rows.kv_head) : 1;
}

class Mask {
 public:
  Mask() = default;
  // For the task's 16 rows from `first_row`.
  __device__ Mask(const Params& p, const Task& task, int first_row)
      : seen_by_all_{task.keys_of(p, first_row + 15).begin, task.keys_of(p, first_row).end},
        seen_{task.keys_of(p, first_row + row_of_half(0)),
              task.keys_of(p, first_row + row_of_half(1))} {}

  template <int kCount>
  __device__ __forceinline__ void apply(float (&scores)[kCount], int first_key) const {
    const int lane_key = first_key + threadIdx.x % 4 * 2;
    if (first_key < seen_by_all_.begin) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (offset_of(i) < seen_[half_of(i)].begin - lane_key) scores[i] = -INFINITY;
      }
    }
    if (first_key + 2 * kCount > seen_by_all_.end) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (offset_of(i) >= seen_[half_of(i)].end - lane_key) scores[i] = -INFINITY;
      }
    }
  }

 private:
  Range seen_by_all_;
  Range seen_[2];
};

struct Softmax {
  // Each row's factor for its accumulators.
  struct Rescale {
    float halves[2];

    template <int kCount>
    __device__ __forceinline__ void apply(float (&acc)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] *= halves[half_of(i)];
    }
  };

  float row_max[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a masked score always gets weight 0
  float row_sum[2] = {0, 0};                // of this lane's weights

  // Replaces the scores by their weights.
  template <int kCount>
  __device__ __forceinline__ Rescale update(float (&scores)[kCount], float unit) {
    Rescale rescale;
    update<1>(this, &scores, unit, &rescale);
    return rescale;
  }

  // The same for several bands. They share the one branch, so that their latencies overlap.
  template <int kBands, int kCount>
  __device__ __forceinline__ static void update(Softmax* bands, float (*scores)[kCount], float unit,
                                                Rescale* rescales) {
    float shifts[kBands][2];
    float largest = 0;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      rescales[band] = bands[band].raise_to_scores(scores[band], unit);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shifts[band][half] = bands[band].row_max[half] * unit;
        largest = fmaxf(largest, fabsf(shifts[band][half]));
      }
    }
    // One fused instruction scales and shifts a score, but the shift has been rounded. Where that
    // error could show, the subtraction comes first.
    if (__any_sync(cuda::kAllLanes, largest > 1024)) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) scores[band][i] -= bands[band].row_max[half_of(i)];
        shifts[band][0] = shifts[band][1] = 0;
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float& score = scores[band][i];
        score = ptx::ex2_approx_ftz(fmaf(score, unit, -shifts[band][half_of(i)]));
        bands[band].row_sum[half_of(i)] += score;
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ Rescale raise_to_scores(const float (&scores)[kCount], float unit) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    // Four, to hide their latency.
    float chains[4] = {row_max[0], scores[1], row_max[1], scores[3]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) chains[i % 4] = larger(chains[i % 4], scores[i]);
    const float new_max[2] = {across_row(larger(chains[0], chains[1]), larger),
                              across_row(larger(chains[2], chains[3]), larger)};
    return raise(new_max, unit);
  }

  // To maxima that are no lower.
  __device__ __forceinline__ Rescale raise(const float (&new_max)[2], float unit) {
    Rescale rescale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale.halves[half] = ptx::ex2_approx_ftz((row_max[half] - new_max[half]) * unit);
      row_max[half] = new_max[half];
      row_sum[half] *= rescale.halves[half];
    }
    return rescale;
  }
};

// The weights of 16 keys as the A operand of a tensor-core product.
template <class T>
__device__ __forceinline__ void pack_probabilities(uint32_t (&pairs)[4], const float* weights) {
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = cuda::pack_half2<T>(weights[2 * i], weights[2 * i + 1]);
}

}  // namespace opkiln::kernels::attention
