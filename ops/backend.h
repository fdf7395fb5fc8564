// The step from tensors to kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"

#if OPKILN_WITH_CUDA
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace opkiln::ops {

// For a dtype that has been checked.
inline kernels::DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return kernels::DType::kFloat16;
    case at::kBFloat16:
      return kernels::DType::kBFloat16;
    case at::kDouble:
      return kernels::DType::kFloat64;
    default:
      return kernels::DType::kFloat32;
  }
}

inline kernels::DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

// Along the last dimension of an int32 or int64 tensor.
inline kernels::Indices indices_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.stride(-1), tensor.scalar_type() == at::kLong};
}

// The tensor, or a copy, that is dense and starts at a multiple of 16 bytes.
inline at::Tensor aligned_dense(const at::Tensor& tensor) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  return is_aligned && tensor.is_contiguous() ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Whether there is anything to compute. An operator is one function for CPU, CUDA and Meta: it
// checks and allocates from symbolic sizes, and returns here unless this holds for its result.
inline bool has_work(const at::Tensor& result) { return !result.is_meta() && result.numel() > 0; }

#if OPKILN_WITH_CUDA
// Calls the run_cuda that lives beside `Params`, on the current stream. Params that have a
// workspace get one of cuda_workspace_bytes.
template <class Params>
void run_on_current_gpu(Params params) {
  [[maybe_unused]] at::Tensor workspace;
  if constexpr (requires { params.workspace; }) {
    if (const int64_t bytes = cuda_workspace_bytes(params); bytes > 0) {
      workspace = at::empty({bytes}, at::dtype(at::kByte).device(at::kCUDA));
      params.workspace = workspace.mutable_data_ptr();
    }
  }
  run_cuda(params, c10::cuda::getCurrentCUDAStream().stream());
}
#endif

// For a family that has both run_cpu and run_cuda.
template <class Params>
void run_on([[maybe_unused]] at::Device device, const Params& params) {
#if OPKILN_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return run_on_current_gpu(params);
  }
#endif
  run_cpu(params);
}

}  // namespace opkiln::ops
