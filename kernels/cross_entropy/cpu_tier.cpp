// A row at a time, in three passes: its maximum, the sum of its exponentials, and the gradient.

#include <cmath>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/vectors.h"
#include "kernels/cross_entropy/cross_entropy.h"

namespace opkiln::kernels::cross_entropy {
namespace {

template <class T>
__attribute__((flatten)) T loss_of_row(const Params& p, T* row, int64_t label) {
  using V = cpu::Vector<T>;
  constexpr int kLanes = V::size();
  constexpr int64_t kStretch = 32 * kLanes;  // A long sum loses less if it is made of short ones.
  const V cap(static_cast<T>(p.softcap));

  V largest(-INFINITY);
  cpu::for_each_vector<T>(0, p.classes, [&](int64_t i, int count) {
    V x = cpu::load(row + i, count);
    if (p.softcap > 0) {
      x = (x / cap).tanh() * cap;
      cpu::store(row + i, x, count);
    }
    largest = V::set(largest, at::vec::maximum(largest, x), count);
  });
  const T row_max =
      at::vec::vec_reduce_all<T>([](V a, V b) { return at::vec::maximum(a, b); }, largest);
  const auto weights = [&](V x) { return math::Arithmetic<V>::exp(x - V(row_max)); };

  double row_sum = std::isfinite(row_max) ? 0 : NAN;
  for (int64_t first = 0; first < p.classes; first += kStretch) {
    V sum(0);
    cpu::for_each_vector<T>(first, min(first + kStretch, p.classes), [&](int64_t i, int count) {
      sum = V::set(sum, sum + weights(cpu::load(row + i, count)), count);
    });
    row_sum += at::vec::vec_reduce_all<T>(std::plus<V>(), sum);
  }
  const T chosen = row[label];

  if (p.gradient != nullptr) {
    const V normalizer(static_cast<T>(1 / row_sum));
    cpu::for_each_vector<T>(0, p.classes, [&](int64_t i, int count) {
      const V x = cpu::load(row + i, count);
      const V slope = p.softcap > 0 ? V(1) - (x / cap) * (x / cap) : V(1);
      cpu::store(row + i, weights(x) * normalizer * slope, count);
    });
    const double ratio = p.softcap > 0 ? chosen / p.softcap : 0;
    row[label] -= static_cast<T>(1 - ratio * ratio);
  }
  return static_cast<T>(std::log(row_sum) + (static_cast<double>(row_max) - chosen));
}

template <class T>
void run_rows(const Params& p) {
  cpu::parallel_for(p.rows, p.classes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      T* row = static_cast<T*>(p.logits) + i * p.classes;
      T& loss = static_cast<T*>(p.losses)[i];
      const int64_t label = p.labels[i];
      if (label != p.ignored_label && label >= 0 && label < p.classes) {
        loss = loss_of_row(p, row, label);
        continue;
      }
      loss = label == p.ignored_label ? 0 : NAN;
      for (int64_t j = 0; p.gradient != nullptr && j < p.classes; ++j) row[j] = loss;
    }
  });
}

}  // namespace

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const Params& params) {
  (params.dtype == DType::kFloat64 ? run_rows<double> : run_rows<float>)(params);
}

}  // namespace opkiln::kernels::cross_entropy
