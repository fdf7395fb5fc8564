// Cards as NVIDIA's data sheets give them, for OPKILN_EMULATE and for tests of the planners.
// Kernels and planners never compare against these: they ask core/gpu.h for features.
#pragma once

#include <iterator>

#include "kernels/core/gpu.h"

namespace opkiln::kernels {

// The groups of SMs differ from card to card, so these counts are estimates.
constexpr auto clusters_in(int groups, int group_sms) {
  decltype(Gpu::resident_clusters) counts{};
  for (int size = 2; size < std::ssize(counts); ++size) counts[size] = groups * (group_sms / size);
  return counts;
}

inline constexpr Gpu kA100{
    .sms = 108, .shared_bytes = 163 * 1024, .bytes_per_microsecond = 2.039e6};
inline constexpr Gpu kRtx3090{
    .sms = 82, .shared_bytes = kPortableSharedBytes, .bytes_per_microsecond = 0.936e6};
inline constexpr Gpu kH100{.sms = 132,
                           .shared_bytes = 227 * 1024,
                           .bytes_per_microsecond = 3.352e6,
                           .pdl = true,
                           .tma = true,
                           .max_cluster_size = 16,
                           .wgmma = true,
                           .resident_clusters = clusters_in(8, 16)};
inline constexpr Gpu kB200{.sms = 148,
                           .shared_bytes = 227 * 1024,
                           .bytes_per_microsecond = 8e6,
                           .pdl = true,
                           .tma = true,
                           .max_cluster_size = 16,
                           .resident_clusters = clusters_in(8, 18)};
inline constexpr Gpu kRtx5090{.sms = 170,
                              .shared_bytes = kPortableSharedBytes,
                              .bytes_per_microsecond = 1.792e6,
                              .pdl = true,
                              .tma = true,
                              .max_cluster_size = 8,
                              .resident_clusters = clusters_in(11, 14)};

}  // namespace opkiln::kernels
