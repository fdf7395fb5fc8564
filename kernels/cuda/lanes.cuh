#pragma once

#include "kernels/cuda/ptx/store.cuh"
#include "kernels/cuda/types.cuh"

namespace opkiln::kernels::cuda {

// Neighbouring elements in global memory that one thread has: a single one, or whole aligned packs.
// It lets one kernel serve both the sizes that are multiples of a pack and the others.
template <class T, int kCount>
class Lanes {
  static constexpr int kSize = Pack<T>::kSize;

 public:
  __device__ __forceinline__ static Lanes load(const T* from) {
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < kCount / kSize; ++i) lanes.packs_[i] = load_pack(from + i * kSize);
    return lanes;
  }

  template <class S>
  __device__ __forceinline__ static void store(T* to, const S (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += kSize) {
      const auto& part = reinterpret_cast<const S(&)[kSize]>(values[i]);
      if constexpr (std::is_same_v<S, T>) {
        Pack<T> pack;
#pragma unroll
        for (int j = 0; j < kSize; ++j) pack.values[j] = part[j];
        ptx::st_global_v4(to + i, pack);
      } else {
        ptx::st_global_v4(to + i, narrow<T>(part));
      }
    }
  }

  __device__ __forceinline__ auto operator[](int lane) const {
    return std::conditional_t<sizeof(T) == 2, float, T>(packs_[lane / kSize].values[lane % kSize]);
  }

 private:
  Pack<T> packs_[kCount / kSize];
};

template <class T>
class Lanes<T, 1> {
 public:
  __device__ __forceinline__ static Lanes load(const T* from) {
    Lanes lanes;
    lanes.value_ = *from;
    return lanes;
  }

  template <class S>
  __device__ __forceinline__ static void store(T* to, const S (&values)[1]) {
    *to = T(values[0]);
  }

  __device__ __forceinline__ auto operator[](int /*lane*/) const {
    return std::conditional_t<sizeof(T) == 2, float, T>(value_);
  }

 private:
  T value_;
};

}  // namespace opkiln::kernels::cuda
