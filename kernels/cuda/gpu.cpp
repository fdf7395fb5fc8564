#include "kernels/core/gpu.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "kernels/cuda/status.h"

namespace opkiln::kernels {
namespace {

bool portable_requested() {
  const char* value = std::getenv("OPKILN_PORTABLE");
  return value != nullptr && std::string_view(value) == "1";
}

Gpu describe(int device) {
  static const bool portable = portable_requested();
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
    return value;
  };
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {
      .sms = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes = portable ? std::min(shared_bytes, kPortableSharedBytes) : shared_bytes,
      .hopper =
          OPKILN_WITH_HOPPER && !portable && attribute(cudaDevAttrComputeCapabilityMajor) == 9,
  };
}

}  // namespace

Gpu current_gpu() {
  // A call asks several times, and the driver's answers would show in its host time.
  thread_local int known_device = -1;
  thread_local Gpu known;
  if (const int device = cuda::current_device(); device != known_device) {
    known = describe(device);
    known_device = device;
  }
  return known;
}

}  // namespace opkiln::kernels
