// Routing, a token at a time.

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/core/portability.h"
#include "kernels/moe/moe.h"
#include "kernels/moe/ranking.h"

namespace opkiln::kernels::moe {
namespace {

template <class T>
void route(const RouteParams& p, int64_t begin, int64_t end) {
  std::vector<int64_t> ranking(p.experts);
  for (int64_t token = begin; token < end; ++token) {
    const T* logits = static_cast<const T*>(p.logits) + token * p.experts;
    const auto is_before = [logits](int64_t a, int64_t b) {
      return Candidate<T, int64_t>{logits[a], a}.is_before({logits[b], b});
    };
    std::iota(ranking.begin(), ranking.end(), 0);
    std::partial_sort(ranking.begin(), ranking.begin() + p.top_k, ranking.end(), is_before);

    const auto share_of = [&](int64_t rank) {
      return std::exp(logits[ranking[rank]] - logits[ranking[0]]);
    };
    double total = 0;
    for (int64_t rank = 0; rank < (p.renormalize ? p.top_k : p.experts); ++rank)
      total += share_of(rank);
    for (int64_t rank = 0; rank < p.top_k; ++rank) {
      static_cast<T*>(p.weights)[token * p.top_k + rank] = static_cast<T>(share_of(rank) / total);
      p.ids[token * p.top_k + rank] = ranking[rank];
    }
  }
}

}  // namespace

void run_cpu(const RouteParams& p) {
  constexpr int64_t kGrain = 4096;  // logits
  at::parallel_for(0, p.tokens, ceil_div(kGrain, p.experts), [&](int64_t begin, int64_t end) {
    (p.dtype == DType::kFloat64 ? route<double> : route<float>)(p, begin, end);
  });
}

}  // namespace opkiln::kernels::moe
