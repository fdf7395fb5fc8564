// Hands buffers in shared memory from the threads that fill them to those that read them, and back.
#pragma once

#include "kernels/cuda/ptx/mbarrier.cuh"

namespace opkiln::kernels::cuda {

// Each side walks the pipeline with a Turn of its own.
template <int kSlots>
struct Pipeline {
  struct State {
    int slot = 0;
    uint32_t parity = 0;

    __device__ void advance() {
      if (++slot < kSlots) return;
      slot = 0;
      parity ^= 1;
    }
  };

  ptx::Mbarrier full[kSlots];
  ptx::Mbarrier empty[kSlots];

  // By one thread. `fillers` counts the arrivals at `full`.
  __device__ void init(int fillers, int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(fillers);
      empty[slot].init(reading_warps * 32);
    }
  }

  __device__ void producer_acquire(State turn) { empty[turn.slot].wait(turn.parity ^ 1); }
  __device__ void consumer_wait(State turn) { full[turn.slot].wait(turn.parity); }

  // By every reading thread. One lane could speak for its warp, but racecheck does not follow that.
  __device__ void release(State turn) { empty[turn.slot].arrive(); }
};

}  // namespace opkiln::kernels::cuda
