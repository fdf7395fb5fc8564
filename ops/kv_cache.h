// What attention and the cache writes share: the checks on a cache, and the kernels' view of
// tensors.
#pragma once

#include "kernels/kv_cache/kv_cache.h"
#include "ops/checks.h"

namespace opkiln::ops {

inline bool is_float8(const at::Tensor& cache) { return cache.scalar_type() == at::kFloat8_e4m3fn; }

// The factors of float8 caches, as they were given. Either may be undefined, for 1.
struct CacheScales {
  CacheScales(const std::optional<at::Tensor>& k_scale, const std::optional<at::Tensor>& v_scale)
      : k(k_scale.value_or(at::Tensor())), v(v_scale.value_or(at::Tensor())) {}

  at::Tensor k;
  at::Tensor v;
};

// `like` gives the device, and the dtype unless the caches are float8.
void check_caches(Operator op, const at::Tensor& k_cache, const at::Tensor& v_cache, Named like,
                  const CacheScales& scales);

kernels::kv_cache::Cache cache_of(const at::Tensor& cache, const at::Tensor& scale);
kernels::Vectors vectors_of(const at::Tensor& tensor);

void check_write(Operator op, const at::Tensor& k_cache, const at::Tensor& v_cache,
                 const at::Tensor& k, const at::Tensor& v, const at::Tensor& slots,
                 const CacheScales& scales);
void write_checked(const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& k,
                   const at::Tensor& v, const at::Tensor& slots, const CacheScales& scales);

// [..., heads, dim] as [tokens, heads, dim], copied unless it is dense in dim and apart from
// `written`.
at::Tensor readable_heads(const at::Tensor& source, std::initializer_list<at::Tensor> written = {});

// A checked write, with the tensors that it points into.
struct PreparedWrite {
  PreparedWrite(const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& k,
                const at::Tensor& v, const at::Tensor& slots, const CacheScales& scales);

  at::Tensor keys;
  at::Tensor values;
  at::Tensor flat_slots;
  kernels::kv_cache::CacheWrite params;
};

}  // namespace opkiln::ops
