#include <ATen/Parallel.h>

#include <cstring>

#include "kernels/kv_cache/kv_cache.h"

namespace opkiln::kernels::kv_cache {

void run_cpu(const CacheWrite& w) {
  constexpr int64_t kGrainBytes = 65536;
  at::parallel_for(0, w.tokens, ceil_div(kGrainBytes, w.heads * w.head_bytes),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t token = begin; token < end; ++token) {
                       const int64_t slot = w.slots[token];
                       if (!w.has(slot)) continue;
                       for (int64_t head = 0; head < w.heads; ++head) {
                         std::memcpy(w.k_cache.at(slot / w.page_size, slot % w.page_size, head),
                                     w.k.at(token, head), w.head_bytes);
                         std::memcpy(w.v_cache.at(slot / w.page_size, slot % w.page_size, head),
                                     w.v.at(token, head), w.head_bytes);
                       }
                     }
                   });
}

}  // namespace opkiln::kernels::kv_cache
