// Adam over many tensors in one launch. Their addresses travel as kernel arguments, so nothing is
// copied to the device and a graph can capture the launch. A block takes one piece of one tensor.

#include "kernels/cuda/arithmetic.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/optim/update.h"

namespace opkiln::kernels::optim {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxSlots = 128;

struct Batch {
  int size;
  int first_blocks[kMaxSlots];
  Slot slots[kMaxSlots];
  Numbers numbers;
  bool rounds_stochastically;
  uint64_t seed;
};

// A thread takes kCount groups of kLanes neighbours, kThreads elements apart.
template <class T, class Moment, int kLanes, int kCount>
__device__ __forceinline__ void update_elements(const Batch& batch, const Slot& slot,
                                                const Constants<Compute<T>>& constants,
                                                int64_t first) {
  using S = Compute<T>;
  cuda::Lanes<T, kLanes> params[kCount], grads[kCount];
  cuda::Lanes<Moment, kLanes> ms[kCount], vs[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t index = kLanes > 1 ? first : min(first + i * kThreads, slot.count - 1);
    params[i] = params[i].load(static_cast<const T*>(slot.params) + index);
    grads[i] = grads[i].load(static_cast<const T*>(slot.grads) + index);
    ms[i] = ms[i].load(static_cast<const Moment*>(slot.m) + index);
    vs[i] = vs[i].load(static_cast<const Moment*>(slot.v) + index);
  }
  const Update<S> update(constants, batch.numbers, slot);

#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t index = first + i * kThreads;
    S p[kLanes], m[kLanes], v[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      p[lane] = params[i][lane], m[lane] = ms[i][lane], v[lane] = vs[i][lane];
      update.apply(p[lane], S(grads[i][lane]), m[lane], v[lane]);
    }
    if (!update.is_due() || index >= slot.count) return;
    const auto store = [&]<class Stored>(Stored* to, S(&values)[kLanes], Noise::Array array) {
      if constexpr (std::is_same_v<Stored, __nv_bfloat16>) {
        if (batch.rounds_stochastically) {
          const Noise noise(batch.seed, update.step(), slot.stream, array, index);
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            values[lane] = noise.round(values[lane], kLanes > 1 ? lane : index % Noise::kSize);
          }
        }
      }
      cuda::Lanes<Stored, kLanes>::store(to + index, values);
    };
    store(static_cast<T*>(slot.params), p, Noise::kParams);
    store(static_cast<Moment*>(slot.m), m, Noise::kM);
    store(static_cast<Moment*>(slot.v), v, Noise::kV);
  }
}

template <class T, class Moment>
__global__ void __launch_bounds__(kThreads, 4)
    adam(const __grid_constant__ Batch batch,
         const __grid_constant__ Constants<Compute<T>> constants) {
  constexpr int kLanes = cuda::Pack<T>::kSize;
  int own = 0;
#pragma unroll
  for (int leap = kMaxSlots / 2; leap > 0; leap /= 2) {
    if (own + leap < batch.size && batch.first_blocks[own + leap] <= blockIdx.x) own += leap;
  }
  const Slot& slot = batch.slots[own];
  const int64_t first = int64_t{blockIdx.x - batch.first_blocks[own]} * kThreads * kLanes;
  const bool has_packs = cuda::is_pack_aligned(slot.params) & cuda::is_pack_aligned(slot.grads) &
                         cuda::is_pack_aligned(slot.m) & cuda::is_pack_aligned(slot.v) &
                         (first + kThreads * kLanes <= slot.count);
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (has_packs) {
    return update_elements<T, Moment, kLanes, 1>(batch, slot, constants,
                                                 first + threadIdx.x * kLanes);
  }
  constexpr int kCount = min(kLanes, 4);
#pragma unroll 1
  for (int i = 0; i < kLanes; i += kCount) {
    update_elements<T, Moment, 1, kCount>(batch, slot, constants,
                                          first + i * kThreads + threadIdx.x);
  }
}

// A launch of its own, since every block of a tensor reads the old count.
__global__ void advance_steps(const __grid_constant__ Batch batch) {
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (!has_overflowed(batch.numbers)) *batch.slots[threadIdx.x].steps_taken += 1;
}

}  // namespace

void run_cuda(const Params& params, Stream stream) {
  dispatch_types<cuda::Floats>(params, [&]<class T, class Moment>() {
    Batch batch{.numbers = params.numbers,
                .rounds_stochastically = params.settings.rounds_stochastically,
                .seed = params.settings.seed};
    for (auto left = params.slots; !left.empty(); left = left.subspan(batch.size)) {
      cuda::Launch shape{.action = "Adam",
                         .stream = stream,
                         .blocks = 0,
                         .threads = kThreads,
                         .pdl = current_gpu().pdl};
      batch.size = min<size_t>(left.size(), kMaxSlots);
      for (int i = 0; i < batch.size; ++i) {
        batch.slots[i] = left[i];
        batch.first_blocks[i] = static_cast<int>(shape.blocks);
        shape.blocks += ceil_div<int64_t>(left[i].count, kThreads * cuda::Pack<T>::kSize);
      }
      if (shape.blocks > 0) {
        cuda::launch(adam<T, Moment>, shape, batch, Constants<Compute<T>>(params.settings));
      }
      if (left[0].steps_taken == nullptr) continue;
      shape.blocks = 1;
      shape.threads = batch.size;
      cuda::launch(advance_steps, shape, batch);
    }
  });
}

}  // namespace opkiln::kernels::optim
