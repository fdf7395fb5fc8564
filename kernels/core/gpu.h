// What launch planning knows of a card: its features and limits, never its name.
#pragma once

#include <array>

namespace opkiln::kernels {

// A feature is on only if the card has it and this build has code that uses it there.
struct Gpu {
  int sms;
  int shared_bytes;              // the most that one block may have
  double bytes_per_microsecond;  // the peak bandwidth of its memory
  bool pdl = false;              // programmatic dependent launch
  bool tma = false;
  int max_cluster_size = 1;  // of blocks that take all of `shared_bytes`
  bool wgmma = false;
  // By their size, how many clusters of two or more such blocks run at once. Each lies within one
  // group of SMs.
  std::array<int, 9> resident_clusters = {};

  constexpr bool has_clusters() const { return max_cluster_size > 1; }
};

// The shared memory of sm_86, sm_89 and sm_120. Every kernel but those on wgmma fits in it.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// In a grid of clusters. %clusterid is a float32 product with the reciprocal of the cluster's size,
// which loses its last bits some way past here.
inline constexpr int kMaxClusterBlocks = 1 << 20;

// Describes the current device, as restricted by OPKILN_PORTABLE and OPKILN_EMULATE.
Gpu current_gpu();

}  // namespace opkiln::kernels
