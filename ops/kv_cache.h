// What attention and the cache write share: the checks on a cache, and the kernels' view of
// tensors.
#pragma once

#include "kernels/attention/attention.h"
#include "ops/checks.h"

namespace opkiln::ops {

// `like` gives the dtype and the device.
void check_caches(Operator op, const at::Tensor& k_cache, const at::Tensor& v_cache, Named like);

kernels::attention::Cache cache_of(const at::Tensor& cache);
kernels::attention::Vectors vectors_of(const at::Tensor& tensor);
// Along the last dimension.
kernels::attention::Indices indices_of(const at::Tensor& tensor);

}  // namespace opkiln::ops
