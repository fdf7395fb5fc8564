// Vectors of computed values, from and to stored ones. For files that are compiled once per tier.
#pragma once

#include <algorithm>

#include "kernels/core/dtype.h"
#include "kernels/cpu/arithmetic.h"

namespace opkiln::kernels::cpu {

template <class T>
using Vector = at::vec::Vectorized<Compute<T>>;

// GCC otherwise warns that ATen's partial loads and stores may overrun.
template <class T>
OPKILN_HOST_DEVICE void assume_within_vector(int count) {
  if (count < 0 || count > Vector<T>::size()) __builtin_unreachable();
}

// Calls `body(first, count)` for the whole vectors from `begin` to `end`, and then for any rest.
template <class T, class Body>
OPKILN_HOST_DEVICE void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  constexpr int kLanes = Vector<T>::size();
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, static_cast<int>(end - begin));
}

// Lanes past `count` are 0.
template <class T>
OPKILN_HOST_DEVICE Vector<T> load(const T* from, int count = Vector<T>::size()) {
  assume_within_vector<T>(count);
  if constexpr (sizeof(T) == 2) {
    T padded[Vector<T>::size()] = {};
    if (count < Vector<T>::size()) {
      std::copy_n(from, count, padded);
      from = padded;
    }
    Vector<T> values;
    at::vec::load_to_float(from, values);
    return values;
  } else {
    return Vector<T>::loadu(from, count);
  }
}

template <class T>
OPKILN_HOST_DEVICE void store(T* to, Vector<T> values, int count = Vector<T>::size()) {
  assume_within_vector<T>(count);
  if constexpr (sizeof(T) == 2) {
    at::vec::convert<T>(values).store(to, count);
  } else {
    values.store(to, count);
  }
}

}  // namespace opkiln::kernels::cpu
