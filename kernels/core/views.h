// How kernels see tensors of indices and of heads.
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"

namespace opkiln::kernels {

// int32 or int64 values. Null data means that the argument was not given; stride 0 shares one
// value.
struct Indices {
  const void* data = nullptr;
  int64_t stride = 0;
  bool is_int64 = true;

  OPKILN_HOST_DEVICE bool is_given() const { return data != nullptr; }
  OPKILN_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i * stride]
                    : static_cast<const int32_t*>(data)[i * stride];
  }
  OPKILN_HOST_DEVICE int64_t value_or(int64_t i, int64_t absent) const {
    return is_given() ? (*this)[i] : absent;
  }
  OPKILN_HOST_DEVICE Indices from(int64_t index) const {
    return {static_cast<const char*>(data) + index * stride * (is_int64 ? 8 : 4), stride, is_int64};
  }
};

// [tokens, heads, dim], dense in dim. Strides are in bytes.
struct Vectors {
  const char* data;
  int64_t token_stride;
  int64_t head_stride;

  OPKILN_HOST_DEVICE const char* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  bool is_aligned() const {
    return (reinterpret_cast<intptr_t>(data) | token_stride | head_stride) % 16 == 0;
  }
};

}  // namespace opkiln::kernels
