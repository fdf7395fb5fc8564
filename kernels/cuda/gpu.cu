// Finds the current device's features, and applies the two variables that restrict them.

#include "kernels/core/gpu.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "kernels/core/cards.h"
#include "kernels/cuda/launch.cuh"

namespace opkiln::kernels {
namespace {

constexpr const char* kAction = "reading the GPU's properties";

// Never launched. The driver picks its code as it does for every other kernel, so it tells which
// instructions those were compiled with: PTX for sm_80 has no TMA, even on a card that does.
__global__ void probe() {}

void describe_clusters(Gpu& gpu) {
  constexpr int kWanted = 16;
  const int shared_bytes = gpu.shared_bytes;
  cuda::check(
      cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      kAction);
  cuda::check(cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
              kAction);
  const cuda::LaunchConfig config(
      {.action = kAction, .blocks = kWanted, .threads = 256, .shared_bytes = shared_bytes});
  int size = 1;
  cuda::check(cudaOccupancyMaxPotentialClusterSize(&size, probe, config.get()), kAction);
  gpu.max_cluster_size = max(1, min(size, kWanted));
  for (size = 2; size <= min<int>(gpu.max_cluster_size, gpu.resident_clusters.size() - 1); ++size) {
    const cuda::LaunchConfig cluster({.action = kAction,
                                      .blocks = size,
                                      .threads = 256,
                                      .shared_bytes = shared_bytes,
                                      .cluster_size = size});
    cuda::check(cudaOccupancyMaxActiveClusters(&gpu.resident_clusters[size], probe, cluster.get()),
                kAction);
  }
}

Gpu describe(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, which, device), kAction);
    return value;
  };
  cudaFuncAttributes code;
  cuda::check(cudaFuncGetAttributes(&code, probe), "finding code for this GPU in this build");
  const bool has_sm90_code = code.ptxVersion >= 90;
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  // The clock is in kHz, with two transfers in each cycle. A card that states none gets a slow one.
  const double bandwidth =
      2e-3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  Gpu gpu{.sms = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = shared_bytes,
          .bytes_per_microsecond = max(bandwidth, 1e5),
          .pdl = has_sm90_code,
          .tma = has_sm90_code,
          .wgmma = OPKILN_WITH_WGMMA && attribute(cudaDevAttrComputeCapabilityMajor) == 9};
  if (has_sm90_code && attribute(cudaDevAttrClusterLaunch) != 0) describe_clusters(gpu);
  return gpu;
}

// `other`, as far as `real` can run its plans. No kernel needs all of its blocks to be resident, so
// `other` may have more SMs.
Gpu emulating(const Gpu& real, Gpu other) {
  other.shared_bytes = min(other.shared_bytes, real.shared_bytes);
  other.pdl &= real.pdl;
  other.tma &= real.tma;
  other.max_cluster_size = min(other.max_cluster_size, real.max_cluster_size);
  other.wgmma &= real.wgmma;
  if (!real.has_clusters()) other.resident_clusters = {};
  return other;
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Gpu card_named(std::string_view name) {
  for (const auto& [known, card] :
       {std::pair{"a100", kA100}, std::pair{"rtx3090", kRtx3090}, std::pair{"rtx5090", kRtx5090}}) {
    if (name == known) return card;
  }
  throw std::runtime_error("opkiln: OPKILN_EMULATE must be a100, rtx3090 or rtx5090, but is \"" +
                           std::string(name) + '"');
}

Gpu restricted(Gpu gpu) {
  static const std::string emulated(variable("OPKILN_EMULATE"));
  static const bool is_portable = variable("OPKILN_PORTABLE") == "1";
  if (!emulated.empty()) gpu = emulating(gpu, card_named(emulated));
  if (is_portable) gpu = emulating(gpu, {gpu.sms, kPortableSharedBytes, gpu.bytes_per_microsecond});
  return gpu;
}

}  // namespace

Gpu current_gpu() {
  // A call asks several times, and the driver's answers would show in its host time.
  thread_local int known_device = -1;
  thread_local Gpu known;
  if (const int device = cuda::current_device(); device != known_device) {
    known = restricted(describe(device));
    known_device = device;
  }
  return known;
}

}  // namespace opkiln::kernels
