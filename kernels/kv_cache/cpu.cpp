#include <ATen/Parallel.h>
#include <c10/util/Float8_e4m3fn.h>

#include <cstring>

#include "kernels/cpu/types.h"
#include "kernels/kv_cache/kv_cache.h"

namespace opkiln::kernels::kv_cache {
namespace {

void write_head(const CacheWrite& w, const Cache& cache, const char* from, int64_t slot,
                int64_t head) {
  char* to = cache.at(slot / w.page_size, slot % w.page_size, head);
  if (!cache.is_float8) return void(std::memcpy(to, from, w.head_bytes));
  cpu::Floats::dispatch(w.dtype, [&]<class T>() {
    const float scale = cache.scale(head);
    for (size_t i = 0; i < w.head_bytes / sizeof(T); ++i)
      reinterpret_cast<c10::Float8_e4m3fn*>(to)[i] =
          held_for_float8(reinterpret_cast<const T*>(from)[i], scale);
  });
}

}  // namespace

void run_cpu(const CacheWrite& w) {
  constexpr int64_t kGrainBytes = 65536;
  at::parallel_for(0, w.tokens, ceil_div(kGrainBytes, w.heads * w.head_bytes),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t token = begin; token < end; ++token) {
                       const int64_t slot = w.slots[token];
                       if (!w.has(slot)) continue;
                       for (int64_t head = 0; head < w.heads; ++head) {
                         write_head(w, w.k_cache, w.k.at(token, head), slot, head);
                         write_head(w, w.v_cache, w.v.at(token, head), slot, head);
                       }
                     }
                   });
}

}  // namespace opkiln::kernels::kv_cache
