#include "kernels/linear_attention/cuda/launchers.h"

namespace opkiln::kernels::linear_attention {

void run_cuda(const ConvParams& p, Stream stream) {
  if (p.batch.sequences > 0) launch_conv(p, stream);
  if (p.batch.offsets.is_given())
    launch_fill_stray_tokens(p.batch, p.dtype, p.out, p.channels, stream);
}

int64_t cuda_workspace_bytes(const DeltaParams& p) {
  return has_chunks(p) ? Workspace::bytes(p) : 0;
}

void run_cuda(const DeltaParams& p, Stream stream) {
  if (p.batch.sequences > 0) {
    launch_step(p, stream);
    if (has_chunks(p)) {
      launch_prepare(p, stream);
      launch_chunked(p, stream);
    }
  }
  if (p.batch.offsets.is_given())
    launch_fill_stray_tokens(p.batch, p.dtype, p.out, int64_t{p.value_heads} * p.value_dim, stream);
  if (p.norm_weight != nullptr) launch_gated_norm(p, stream);
}

}  // namespace opkiln::kernels::linear_attention
