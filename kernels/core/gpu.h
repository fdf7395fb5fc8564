#pragma once

namespace opkiln::kernels {

// What launch planning needs to know of a card.
struct Gpu {
  int sms;
  int shared_bytes;  // the most that one block may have
  bool hopper;       // whether the kernels that use clusters, TMA copies and wgmma may run
};

// The shared memory of sm_86, sm_89 and sm_120. Every portable kernel fits in it.
inline constexpr int kPortableSharedBytes = 99 * 1024;

// In a grid of clusters. %clusterid is a float32 product with the reciprocal of the cluster's size,
// which loses its last bits some way past here.
inline constexpr int kMaxClusterBlocks = 1 << 20;

// Describes the current device. With OPKILN_PORTABLE=1 it describes a consumer card of that size.
Gpu current_gpu();

}  // namespace opkiln::kernels
