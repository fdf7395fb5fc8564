#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"
#include "kernels/cpu/vectors.h"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::norm {
namespace {

template <class T, class Weight, RmsMode kMode>
__attribute__((flatten)) void normalize_row(const RmsParams& params, int64_t row) {
  using S = Compute<T>;
  using V = cpu::Vector<T>;
  constexpr int kLanes = V::size();
  constexpr int64_t kStretch = 32 * kLanes;  // A long sum loses less if it is made of short ones.
  const int64_t width = params.width;
  const T* x = params.x.at<T>(row);
  const T* other = params.other.at<T>(row);
  const auto* weight = static_cast<const Weight*>(params.weight);
  const auto weighted = [&](const T* values, int64_t i, int count) {
    const V plain = cpu::load(values + i, count);
    return weight == nullptr ? plain : plain * cpu::load(weight + i, count);
  };

  if constexpr (kMode == RmsMode::kResidual) {
    T* sum = static_cast<T*>(params.sum) + row * width;
    cpu::for_each_vector<T>(0, width, [&](int64_t i, int count) {
      cpu::store(sum + i, cpu::load(x + i, count) + cpu::load(other + i, count), count);
    });
    x = sum;
  }
  double totals[2] = {};
  for (int64_t first = 0; first < width; first += kStretch) {
    V sums[2] = {V(0), V(0)};
    cpu::for_each_vector<T>(first, min(first + kStretch, width), [&](int64_t i, int count) {
      const V values = cpu::load(x + i, count);
      sums[0] = at::vec::fmadd(values, values, sums[0]);
      if (kMode == RmsMode::kBackward)
        sums[1] = at::vec::fmadd(weighted(other, i, count), values, sums[1]);
    });
    for (int i = 0; i < (kMode == RmsMode::kBackward ? 2 : 1); ++i) {
      totals[i] += at::vec::vec_reduce_all<S>(std::plus<V>(), sums[i]);
    }
  }

  const RmsFactors<double> factors(totals[0], totals[1], 1 / static_cast<double>(width),
                                   params.epsilon);
  const V scale(static_cast<S>(factors.scale));
  const V slope(static_cast<S>(factors.slope));
  T* out = static_cast<T*>(params.out) + row * width;
  cpu::for_each_vector<T>(0, width, [&](int64_t i, int count) {
    if constexpr (kMode == RmsMode::kBackward) {
      const V direct = weighted(other, i, count) * scale;
      cpu::store(out + i, at::vec::fmadd(cpu::load(x + i, count), slope, direct), count);
    } else if constexpr (kMode == RmsMode::kAdd) {
      const V sum = at::vec::fmadd(weighted(x, i, count), scale, cpu::load(other + i, count));
      cpu::store(out + i, params.factor == nullptr ? sum : sum * V(*params.factor), count);
    } else {
      cpu::store(out + i, weighted(x, i, count) * scale, count);
    }
  });
}

}  // namespace

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const RmsParams& params) {
  dispatch_rms<cpu::Floats>(params, [&]<class T, class Weight, RmsMode kMode>() {
    cpu::parallel_for(params.rows, params.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) normalize_row<T, Weight, kMode>(params, row);
    });
  });
}

}  // namespace opkiln::kernels::norm
