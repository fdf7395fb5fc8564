// The one way in which kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/core/gpu.h"
#include "kernels/core/portability.h"
#include "kernels/cuda/status.h"

namespace opkiln::kernels::cuda {

inline constexpr int64_t kMaxBlocks = INT32_MAX;

struct Launch {
  const char* action;  // completes "opkiln: ... failed"
  Stream stream;
  int64_t blocks;
  int threads;
  int shared_bytes = 0;  // a kernel that takes over 48 KB declares no static shared memory
  int cluster_size = 0;  // 0 launches no clusters
  // Programmatic dependent launch (PDL): the kernel may start while the one before it still runs.
  // It must call pdl_wait() before it touches global memory.
  bool pdl = false;
};

// pdl_wait() returns once the previous kernel has ended, and pdl_trigger() lets the next one start.
// Both do nothing before sm_90.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Raises the kernel's limits to the card's. They belong to the kernel, not to a launch, so setting
// just what one call needs could break a concurrent call from another thread.
template <class Kernel>
void lift_limits(Kernel* kernel, const Launch& shape) {
  if (shape.shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               current_gpu().shared_bytes),
          shape.action);
  }
  if (shape.cluster_size > 8) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          shape.action);
  }
}

class LaunchConfig {
 public:
  explicit LaunchConfig(const Launch& shape) {
    if (shape.blocks > kMaxBlocks) check(cudaErrorInvalidConfiguration, shape.action);
    config_.gridDim = dim3(static_cast<unsigned>(shape.blocks));
    config_.blockDim = dim3(shape.threads);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = shape.stream;
    config_.attrs = attributes_;
    if (shape.cluster_size > 0) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(shape.cluster_size), 1, 1};
    }
    if (shape.pdl) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_{};
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, const Arguments&... arguments) {
  lift_limits(kernel, shape);
  check(cudaLaunchKernelEx(LaunchConfig(shape).get(), kernel, arguments...), shape.action);
}

}  // namespace opkiln::kernels::cuda
