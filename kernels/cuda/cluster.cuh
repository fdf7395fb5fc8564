// A team is the blocks that work on one item and can read each other's shared memory: a cluster
// on Hopper, one block elsewhere. A kernel written against a team serves both.
#pragma once

#include "kernels/cuda/ptx/cluster.cuh"

namespace opkiln::kernels::cuda {

struct BlockTeam {
  static constexpr int kMaxSize = 1;
  __device__ static int size() { return 1; }
  __device__ static int member() { return 0; }
  __device__ static unsigned index() { return blockIdx.x; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void meet() {}
  template <class T>
  __device__ static const T* at(int /*member*/, const T* shared) {
    return shared;
  }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// A block must not exit while another may still read its shared memory.
struct ClusterTeam {
  static constexpr int kMaxSize = 16;
  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int member() { return __clusterRelativeBlockRank(); }
  __device__ static unsigned index() { return __clusterIdx().x; }
  __device__ static void sync() { ptx::sync_cluster_shared(); }
  // Waits for all members, and orders no writes.
  __device__ static void meet() { ptx::meet_cluster(); }
  // The address that `shared` has in another member.
  template <class T>
  __device__ static const T* at(int member, const T* shared) {
    return ptx::in_cluster_block(member, shared);
  }
};
#endif

}  // namespace opkiln::kernels::cuda
