// The mbarrier pipeline: hands stages of shared memory from the producer threads that fill them to
// the consumers that read them, and back.
//
//   producer:  producer_acquire ─► copies ─► arrives at full[stage] ───┐
//                     ▲                                                ▼
//   consumer:  consumer_release ◄─ reads ◄──────────────────── consumer_wait
#pragma once

#include "kernels/cuda/ptx/mbarrier.cuh"
#include "kernels/cuda/ptx/warp.cuh"

namespace opkiln::kernels::cuda {

template <int kStages>
struct Pipeline {
  // Each side goes round the stages with a state of its own.
  struct State {
    int stage = 0;
    uint32_t parity = 0;

    // A kernel whose plan chooses the number of stages uses only the first so many.
    __device__ void advance(int stages = kStages) {
      if (++stage < stages) return;
      stage = 0;
      parity ^= 1;
    }
  };

  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  // Takes the number of arrivals from each side. Follow with fence_proxy_async() and a block
  // barrier.
  __device__ void init_stage(int stage, int producers, int consumers) {
    full[stage].init(producers);
    empty[stage].init(consumers);
  }
  // The first `stages`, with the fence. A warp sets up one barrier at a time, in 30 ns, whichever
  // of its lanes ask, so all warps share them.
  __device__ void init_by_block(int producers, int consumers, int stages = kStages) {
    const int warp = ptx::uniform_warp_index();
    if (warp >= stages || !ptx::elect_sync()) return;
#pragma unroll 1
    for (int stage = warp; stage < stages; stage += blockDim.x / 32)
      init_stage(stage, producers, consumers);
    ptx::fence_proxy_async();
  }

  __device__ void producer_acquire(State state) { empty[state.stage].wait(state.parity ^ 1); }
  __device__ void consumer_wait(State state) { full[state.stage].wait(state.parity); }
  // Every thread that has loaded from the stage calls it. One lane could speak for its warp, but
  // racecheck does not follow that.
  __device__ void consumer_release(State state) { empty[state.stage].arrive(); }
};

}  // namespace opkiln::kernels::cuda
