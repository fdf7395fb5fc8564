// Split-KV decode (flash-decoding): cuda/mainloop.cuh for sequences with one token, or whose rows
// fit one band of 16.

#include "kernels/attention/cuda/mainloop.cuh"

namespace opkiln::kernels::attention {
namespace {

template <int kElementBytes, int kDim, bool kIsFloat8 = false>
struct Decode {
  static constexpr Tiling kTiling = decode_tiling(kElementBytes, kDim, kIsFloat8);
  // Two blocks, and room for those of cuda/finish.cu.
  static constexpr int kMinBlocks = kDim <= 128 ? 3 : 1;
  using Scheduler = DecodeScheduler<kTiling.rows, kTiling.keys, kTiling.warps>;
};

}  // namespace

void launch_decode(const Params& p, const Plan& plan, Stream stream) {
  launch_mainloop<Decode>(p, plan, plan.decode, stream);
}

}  // namespace opkiln::kernels::attention
