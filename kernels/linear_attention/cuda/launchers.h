#pragma once

#include "kernels/linear_attention/plan.h"

namespace opkiln::kernels::linear_attention {

void launch_conv(const ConvParams& params, Stream stream);
// The sequences that are not chunked, and then the launches for those that are.
void launch_step(const DeltaParams& params, Stream stream);
void launch_prepare(const DeltaParams& params, Stream stream);
void launch_chunked(const DeltaParams& params, Stream stream);
void launch_gated_norm(const DeltaParams& params, Stream stream);
// `out` is dense [tokens, width].
void launch_fill_stray_tokens(const RaggedBatch& batch, DType dtype, void* out, int64_t width,
                              Stream stream);

}  // namespace opkiln::kernels::linear_attention
