// The paged KV cache, and the entry points of the kernels that write it.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"

namespace opkiln::kernels::kv_cache {

// [pages, page_size, kv_heads, dim], dense in dim. Strides are in bytes.
struct Cache {
  char* data;
  int64_t page_stride;
  int64_t slot_stride;
  int64_t head_stride;
  // A float8 (e4m3) cache holds each head's values over its scale. Null stands for 1.
  bool is_float8 = false;
  const float* scales = nullptr;
  int64_t scale_stride = 0;

  OPKILN_HOST_DEVICE float scale(int64_t head) const {
    return scales == nullptr ? 1 : scales[head * scale_stride];
  }
  OPKILN_HOST_DEVICE char* at(int64_t page, int64_t slot, int64_t head) const {
    return data + page * page_stride + slot * slot_stride + head * head_stride;
  }
  bool is_aligned() const {
    return (reinterpret_cast<intptr_t>(data) | page_stride | slot_stride | head_stride) % 16 == 0;
  }
};

// What is rounded to float8. A finite value beyond its range is held there, and any other is NaN.
OPKILN_HOST_DEVICE float held_for_float8(float value, float scale) {
  constexpr float kLargest = 448;
  return std::isfinite(value) ? min(max(value / scale, -kLargest), kLargest) : NAN;
}

// Copies each token's keys and values to its slot, if the caches have such a slot. No size is zero.
struct CacheWrite {
  DType dtype;  // of k and v
  Vectors k;
  Vectors v;
  Cache k_cache;
  Cache v_cache;
  Indices slots;
  int64_t tokens;
  int64_t heads;
  int64_t head_bytes;  // in k and v
  int64_t pages;
  int64_t page_size;

  OPKILN_HOST_DEVICE bool has(int64_t slot) const { return slot >= 0 && slot < pages * page_size; }
};

void run_cpu(const CacheWrite& write);
void run_cuda(const CacheWrite& write, Stream stream);

}  // namespace opkiln::kernels::kv_cache
