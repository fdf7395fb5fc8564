// Hands buffers in shared memory from the threads that fill them to those that read them, and back.
#pragma once

#include "kernels/cuda/ptx/mbarrier.cuh"

namespace opkiln::kernels::cuda {

// Each side walks the ring with a Turn of its own.
template <int kSlots>
struct Ring {
  struct Turn {
    int slot = 0;
    uint32_t parity = 0;

    __device__ void advance() {
      if (++slot < kSlots) return;
      slot = 0;
      parity ^= 1;
    }
  };

  ptx::Barrier filled[kSlots];
  ptx::Barrier emptied[kSlots];

  // By one thread. The counts are of arrivals at `filled` and `emptied`.
  __device__ void init(int fillers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(fillers);
      emptied[slot].init(readers);
    }
  }

  __device__ void await_empty(Turn turn) { emptied[turn.slot].wait(turn.parity ^ 1); }
  __device__ void await_full(Turn turn) { filled[turn.slot].wait(turn.parity); }

  // By a whole warp, which counts as one reader.
  __device__ void release(Turn turn) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[turn.slot].arrive();
  }
};

}  // namespace opkiln::kernels::cuda
