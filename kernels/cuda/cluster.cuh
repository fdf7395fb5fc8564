// The blocks that work on one item and can read each other's shared memory: a thread block cluster,
// or a single block with the same interface, so that one kernel serves cards with and without them.
#pragma once

#include "kernels/cuda/ptx/cluster.cuh"

namespace opkiln::kernels::cuda {

struct SingleBlock {
  static constexpr int kMaxSize = 1;
  __device__ static int size() { return 1; }
  __device__ static int block_rank() { return 0; }
  __device__ static unsigned index() { return blockIdx.x; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void sync_relaxed() {}
  template <class T>
  __device__ static const T* at(int /*block_rank*/, const T* shared) {
    return shared;
  }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// A block must not exit while another may still read its shared memory.
struct Cluster {
  static constexpr int kMaxSize = 16;
  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int block_rank() { return __clusterRelativeBlockRank(); }
  __device__ static unsigned index() { return __clusterIdx().x; }
  __device__ static void sync() { ptx::barrier_cluster_sync(); }
  // Waits for all blocks, and orders no writes.
  __device__ static void sync_relaxed() { ptx::barrier_cluster_sync_relaxed(); }
  // The address that `shared` has in another block.
  template <class T>
  __device__ static const T* at(int block_rank, const T* shared) {
    return ptx::mapa(block_rank, shared);
  }
};
#endif

}  // namespace opkiln::kernels::cuda
