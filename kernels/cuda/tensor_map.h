// Descriptions of tensors for TMA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace opkiln::kernels::cuda {

struct Axis {
  int64_t size;
  int64_t stride_bytes;  // a multiple of 16; the innermost axis is dense, and its stride is ignored
  int box;
};

// For 16-bit values at a multiple of 16, with the innermost axis first. That axis has boxes of 64
// values, which land in the layout of cuda/swizzle.cuh.
CUtensorMap swizzled_tensor_map(const void* data, std::initializer_list<Axis> axes);

}  // namespace opkiln::kernels::cuda
