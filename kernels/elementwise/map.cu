// Elementwise kernels. A thread makes one 16-byte pack of the output, and neighbouring threads
// make neighbouring packs.
//
// `map_dense` needs dense, aligned inputs and does no index arithmetic. `map_strided` takes any
// walk, and still loads a pack at once wherever an input allows it.

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/elementwise/functions.h"

namespace opkiln::kernels::elementwise {
namespace {

using cuda::Pack;

// With one pack each. More packs for a thread measured slower, by lengthening the last wave.
constexpr int kThreads = 256;

template <Function kFunction, class T>
__device__ __forceinline__ T evaluate_one(T a, T b) {
  return T(evaluate<kFunction>(Compute<T>(a), Compute<T>(b)));
}

template <Function kFunction, class T>
__device__ __forceinline__ Pack<T> evaluate_pack(const Pack<T>& a, const Pack<T>& b) {
  Compute<T> results[Pack<T>::kSize];
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    results[i] = evaluate<kFunction>(Compute<T>(a.values[i]), Compute<T>(b.values[i]));
  }
  return cuda::narrow<T>(results);
}

template <Function kFunction, class T>
__global__ void __launch_bounds__(kThreads)
    map_dense(T* out, const T* a, const T* b, int64_t count) {
  constexpr bool kHasB = kInputCount<kFunction> == 2;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Pack<T>::kSize;
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (first + Pack<T>::kSize <= count) {
    const Pack<T> as = cuda::load_pack(a + first);
    cuda::store_pack(out + first,
                     evaluate_pack<kFunction>(as, kHasB ? cuda::load_pack(b + first) : as));
    return;
  }
#pragma unroll 1
  for (int64_t i = first; i < count; ++i)
    out[i] = evaluate_one<kFunction>(a[i], kHasB ? b[i] : a[i]);
}

template <class T>
__device__ __forceinline__ Pack<T> load_strided(const Params& params, int input,
                                                const Place& place) {
  const T* first = static_cast<const T*>(params.inputs[input]) + place.offsets[input];
  const int64_t stride = params.walk.axes[0].strides[input];
  if (stride == 1 && cuda::is_pack_aligned(first)) return cuda::load_pack(first);
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kSize; ++i) pack.values[i] = first[i * stride];
  return pack;
}

template <Function kFunction, class T>
__global__ void __launch_bounds__(kThreads) map_strided(const __grid_constant__ Params params) {
  constexpr int kSize = Pack<T>::kSize;
  constexpr int kSecond = kInputCount<kFunction> - 1;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
  cuda::pdl_trigger();
  cuda::pdl_wait();
  if (first >= params.count) return;
  T* out = static_cast<T*>(params.out);

  Place place = params.walk.place_of(first);
  if (place.run >= kSize) {
    const Pack<T> a = load_strided<T>(params, 0, place);
    const Pack<T> b = kSecond == 1 ? load_strided<T>(params, 1, place) : a;
    cuda::store_pack(out + first, evaluate_pack<kFunction>(a, b));
    return;
  }

  // This pack crosses the end of the innermost axis.
#pragma unroll 1
  for (int64_t i = first; i < min(first + kSize, params.count); ++i) {
    place = params.walk.place_of(i);
    out[i] = evaluate_one<kFunction>(
        static_cast<const T*>(params.inputs[0])[place.offsets[0]],
        static_cast<const T*>(params.inputs[kSecond])[place.offsets[kSecond]]);
  }
}

}  // namespace

void run_cuda(const Params& params, Stream stream) {
  const bool is_dense = params.walk.is_dense() && cuda::is_pack_aligned(params.inputs[0]) &&
                        cuda::is_pack_aligned(params.inputs[1]);
  cuda::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    const int64_t per_block = kThreads * Pack<T>::kSize;
    const cuda::Launch shape{.action = "an elementwise kernel",
                             .stream = stream,
                             .blocks = ceil_div(params.count, per_block),
                             .threads = kThreads,
                             .pdl = current_gpu().pdl};
    dispatch_function(params.function, [&]<Function kFunction>() {
      if (!is_dense) return cuda::launch(map_strided<kFunction, T>, shape, params);
      cuda::launch(map_dense<kFunction, T>, shape, static_cast<T*>(params.out),
                   static_cast<const T*>(params.inputs[0]), static_cast<const T*>(params.inputs[1]),
                   params.count);
    });
  });
}

}  // namespace opkiln::kernels::elementwise
