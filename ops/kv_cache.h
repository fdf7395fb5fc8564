// What attention and the cache writes share: the checks on a cache, and the kernels' view of
// tensors.
#pragma once

#include "kernels/kv_cache/kv_cache.h"
#include "ops/checks.h"

namespace opkiln::ops {

// `like` gives the dtype and the device.
void check_caches(Operator op, const at::Tensor& k_cache, const at::Tensor& v_cache, Named like);

kernels::kv_cache::Cache cache_of(const at::Tensor& cache);
kernels::Vectors vectors_of(const at::Tensor& tensor);

void check_write(Operator op, const at::Tensor& k_cache, const at::Tensor& v_cache,
                 const at::Tensor& k, const at::Tensor& v, const at::Tensor& slots);

// [..., heads, dim] as [tokens, heads, dim], copied unless it is dense in dim and apart from
// `written`.
at::Tensor readable_heads(const at::Tensor& source, std::initializer_list<at::Tensor> written = {});

// A checked write, with the tensors that it points into.
struct PreparedWrite {
  PreparedWrite(const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& k,
                const at::Tensor& v, const at::Tensor& slots);

  at::Tensor keys;
  at::Tensor values;
  at::Tensor flat_slots;
  kernels::kv_cache::CacheWrite params;
};

}  // namespace opkiln::ops
