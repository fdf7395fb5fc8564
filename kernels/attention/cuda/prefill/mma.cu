// cuda/mainloop.cuh for the longer sequences, where wgmma_sm90.cu does not serve.

#include "kernels/attention/cuda/mainloop.cuh"

namespace opkiln::kernels::attention {
namespace {

template <int kElementBytes, int kDim, bool kIsFloat8>
struct Prefill {
  static constexpr Tiling kTiling = prefill_tiling(kElementBytes, kDim);
  static constexpr int kMinBlocks = 1;
  using Scheduler = PrefillScheduler<kTiling.rows, kTiling.keys, kTiling.warps>;
};

}  // namespace

void launch_prefill(const Params& p, const Plan& plan, Stream stream) {
  launch_mainloop<Prefill>(p, plan, plan.prefill, stream);
}

}  // namespace opkiln::kernels::attention
