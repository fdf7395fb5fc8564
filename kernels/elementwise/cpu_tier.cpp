// The elementwise inner loop, in the vector instructions of one tier.
//
// Every element goes through the same vector code, so its bits do not depend on the layout or on
// where a thread's range ends. Strided inputs and short runs are first collected into a buffer.

#include "kernels/elementwise/cpu_tier.h"

#include <algorithm>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/types.h"
#include "kernels/elementwise/functions.h"

namespace opkiln::kernels::elementwise {
namespace {

using at::vec::Vectorized;

// A multiple of every vector's size. Two such buffers stay in the first-level cache.
constexpr int64_t kBufferSize = 512;

template <Function kFunction, class T>
Vectorized<T> evaluate_vector(Vectorized<T> a, Vectorized<T> b) {
  if constexpr (sizeof(T) == 2) {
    const auto [a_low, a_high] = at::vec::convert_to_float<T>(a);
    const auto [b_low, b_high] = at::vec::convert_to_float<T>(b);
    return at::vec::convert_from_float<T>(evaluate<kFunction>(a_low, b_low),
                                          evaluate<kFunction>(a_high, b_high));
  } else {
    return evaluate<kFunction>(a, b);
  }
}

template <Function kFunction, class T>
__attribute__((flatten)) void map_dense(T* out, const T* a, const T* b, int64_t count) {
  using V = Vectorized<T>;
  int64_t i = 0;
  for (; i + V::size() <= count; i += V::size()) {
    evaluate_vector<kFunction>(V::loadu(a + i), V::loadu(b + i)).store(out + i);
  }
  if (const auto rest = static_cast<int>(count - i); rest > 0) {
    evaluate_vector<kFunction>(V::loadu(a + i, rest), V::loadu(b + i, rest)).store(out + i, rest);
  }
}

// Returns `count` elements of an input side by side: in place if they are, or else in `buffer`.
template <class T>
const T* collect(const Params& params, int input, int64_t begin, int64_t count, T* buffer) {
  const T* data = static_cast<const T*>(params.inputs[input]);
  const int64_t stride = params.walk.axes[0].strides[input];
  for (int64_t done = 0; done < count;) {
    const Place place = params.walk.place_of(begin + done);
    const T* from = data + place.offsets[input];
    const int64_t run = min(place.run, count - done);
    if (stride == 1 && run == count) return from;
    if (stride == 0) {
      std::fill_n(buffer + done, run, *from);
    } else {
      for (int64_t i = 0; i < run; ++i) buffer[done + i] = from[i * stride];
    }
    done += run;
  }
  return buffer;
}

template <class T>
void walk(const Params& params, int64_t begin, int64_t end, int input_count,
          void (*map)(T*, const T*, const T*, int64_t)) {
  const Axis& inner = params.walk.axes[0];
  const bool has_long_runs = inner.strides[0] == 1 && inner.strides[1] == 1 &&
                             (params.walk.rank == 1 || inner.size >= kBufferSize / 8);
  alignas(64) T buffers[kMaxInputs][kBufferSize];
  while (begin < end) {
    const int64_t count =
        min(end - begin, has_long_runs ? params.walk.place_of(begin).run : kBufferSize);
    const T* a = collect(params, 0, begin, count, buffers[0]);
    const T* b = input_count == 2 ? collect(params, 1, begin, count, buffers[1]) : a;
    map(static_cast<T*>(params.out) + begin, a, b, count);
    begin += count;
  }
}

}  // namespace

template <>
void run_range<cpu::Tier::OPKILN_TIER>(const Params& params, int64_t begin, int64_t end) {
  cpu::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    dispatch_function(params.function, [&]<Function kFunction>() {
      walk<T>(params, begin, end, kInputCount<kFunction>, map_dense<kFunction, T>);
    });
  });
}

}  // namespace opkiln::kernels::elementwise
