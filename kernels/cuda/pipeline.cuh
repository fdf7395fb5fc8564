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

  // By one thread. `fillers` counts the arrivals at `filled`.
  __device__ void init(int fillers, int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(fillers);
      emptied[slot].init(reading_warps * 32);
    }
  }

  __device__ void await_empty(Turn turn) { emptied[turn.slot].wait(turn.parity ^ 1); }
  __device__ void await_full(Turn turn) { filled[turn.slot].wait(turn.parity); }

  // By every reading thread. One lane could speak for its warp, but racecheck does not follow that.
  __device__ void release(Turn turn) { emptied[turn.slot].arrive(); }
};

}  // namespace opkiln::kernels::cuda
