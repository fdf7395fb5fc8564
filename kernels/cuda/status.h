#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace opkiln::kernels::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next call is not blamed for it.
  throw std::runtime_error(std::string("opkiln: ") + action +
                           " failed: " + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

}  // namespace opkiln::kernels::cuda
