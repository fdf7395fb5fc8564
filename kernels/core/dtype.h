// Element types, and the step from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <tuple>
#include <type_traits>

namespace opkiln::kernels {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The type in which values stored as T are computed.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each back end has its own 16-bit types: see cpu/types.h and cuda/types.cuh.
template <class Float16, class BFloat16>
struct FloatTypes {
  template <DType kDType>
  using Type =
      std::tuple_element_t<static_cast<int>(kDType), std::tuple<Float16, BFloat16, float, double>>;

  // For a dtype that is float16 or bfloat16.
  template <class Body>
  static void dispatch_16_bit(DType dtype, Body&& body) {
    if (dtype == DType::kFloat16) return body.template operator()<Float16>();
    body.template operator()<BFloat16>();
  }

  // Calls `body.operator()<T>()` with T being float16, bfloat16 or float32.
  template <class Body>
  static void dispatch(DType dtype, Body&& body) {
    switch (dtype) {
      case DType::kFloat16:
        return body.template operator()<Float16>();
      case DType::kBFloat16:
        return body.template operator()<BFloat16>();
      case DType::kFloat32:
        return body.template operator()<float>();
      case DType::kFloat64:
        break;
    }
    throw std::logic_error("opkiln: this kernel has no float64 form");
  }

  template <class Body>
  static void dispatch_with_float64(DType dtype, Body&& body) {
    if (dtype == DType::kFloat64) return body.template operator()<double>();
    dispatch(dtype, body);
  }
};

}  // namespace opkiln::kernels
