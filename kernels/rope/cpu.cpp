#include <algorithm>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"
#include "kernels/rope/rope.h"

namespace opkiln::kernels::rope {
namespace {

template <class T, bool kIsInterleaved>
void rotate_tokens(const Params& p, int64_t begin, int64_t end) {
  using S = Compute<T>;
  const int pairs = p.pairs;
  std::vector<S> cosines(pairs);
  std::vector<S> sines(pairs);
  const auto rotate_head = [&](const void* source, void* target) {
    const T* from = static_cast<const T*>(source);
    T* to = static_cast<T*>(target);
    for (int64_t i = 0; i < pairs; ++i) {
      const int64_t places[] = {kIsInterleaved ? 2 * i : i, kIsInterleaved ? 2 * i + 1 : i + pairs};
      S first = from[places[0]];
      S second = from[places[1]];
      rotate(first, second, cosines[i], sines[i]);
      to[places[0]] = first;
      to[places[1]] = second;
    }
    std::copy(from + int64_t{2} * pairs, from + p.dim, to + int64_t{2} * pairs);
  };

  const kv_cache::CacheWrite& write = p.write;
  for (int64_t token = begin; token < end; ++token) {
    for (int i = 0; i < pairs; ++i) {
      const double angle = p.half_turns(p.positions[token], i) * std::numbers::pi;
      cosines[i] = static_cast<S>(std::cos(angle));
      sines[i] = static_cast<S>(std::sin(angle));
    }
    for (int head = 0; head < p.heads; ++head) {
      rotate_head(p.q.at(token, head), static_cast<T*>(p.out) + (token * p.heads + head) * p.dim);
    }
    for (int head = 0; head < write.heads && write.has(write.slots[token]); ++head) {
      const auto [page, slot] = std::div(write.slots[token], write.page_size);
      rotate_head(write.k.at(token, head), write.k_cache.at(page, slot, head));
      std::copy_n(write.v.at(token, head), write.head_bytes, write.v_cache.at(page, slot, head));
    }
  }
}

}  // namespace

void run_cpu(const Params& params) {
  cpu::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    const auto rotate = params.is_interleaved ? rotate_tokens<T, true> : rotate_tokens<T, false>;
    cpu::parallel_for(params.tokens, (params.heads + 2 * params.write.heads) * params.dim,
                      [&](int64_t begin, int64_t end) { rotate(params, begin, end); });
  });
}

}  // namespace opkiln::kernels::rope
