// Softmax and its derivative as rules of a sweep.
#pragma once

#include <limits>

#include "kernels/math/activations.h"
#include "kernels/softmax/softmax.h"

namespace opkiln::kernels::softmax {

// The summary is the largest value and the sum of exp(x - largest). The largest is never below the
// lowest finite number, so -inf needs no special case: a line of nothing else gives 0 * (1 / 0).
template <class T>
struct Forward : sweep::Rule<T, sweep::Traits{.summary_size = 2, .factor_count = 2}> {
  using S = Compute<T>;
  template <class V>
  using Pair = sweep::Values<V, 2>;

  template <class V>
  OPKILN_HOST_DEVICE static Pair<V> empty() {
    return {V(std::numeric_limits<S>::lowest()), V(S{0})};
  }

  template <class V, int kCount>
  OPKILN_HOST_DEVICE static Pair<V> summarize(V /*center*/, const V (&x)[kCount],
                                              const V (&/*g*/)[kCount]) {
    V largest = empty<V>().at[0];
    for (const V& value : x) largest = math::Arithmetic<V>::max(largest, value);
    return {largest, sweep::sum_of<kCount>([&](int i) { return exp(x[i] - largest); })};
  }

  // Only the sum that has the smaller maximum changes scale.
  template <class V>
  OPKILN_HOST_DEVICE static Pair<V> merge(const Pair<V>& a, const Pair<V>& b) {
    using M = math::Arithmetic<V>;
    const V scale = exp(V(S{0}) - M::abs(a.at[0] - b.at[0]));
    const V scaled = M::if_less(a.at[0], b.at[0], a.at[1], b.at[1]);
    const V kept = M::if_less(a.at[0], b.at[0], b.at[1], a.at[1]);
    return {M::max(a.at[0], b.at[0]), M::fma(scaled, scale, kept)};
  }

  OPKILN_HOST_DEVICE static Pair<S> factors(const Params& /*params*/, int64_t /*line*/,
                                            const Pair<S>& summary) {
    return {summary.at[0], 1 / summary.at[1]};
  }

  template <class V>
  OPKILN_HOST_DEVICE static V apply(const Pair<V>& factors, V x, V /*g*/) {
    return exp(x - factors.at[0]) * factors.at[1];
  }

 private:
  template <class V>
  OPKILN_HOST_DEVICE static V exp(V x) {
    return math::Arithmetic<V>::template decay<sizeof(T) == 2>(x);
  }
};

// y * (g - sum(g * y)).
template <class T>
struct Backward : sweep::Rule<T, sweep::Traits{.inputs = 2}> {
  template <class V>
  using Sum = sweep::Values<V, 1>;

  template <class V, int kCount>
  OPKILN_HOST_DEVICE static Sum<V> summarize(V /*center*/, const V (&y)[kCount],
                                             const V (&g)[kCount]) {
    return {sweep::sum_of<kCount>([&](int i) { return y[i] * g[i]; })};
  }

  OPKILN_HOST_DEVICE static Sum<Compute<T>> factors(const Params& /*params*/, int64_t /*line*/,
                                                    const Sum<Compute<T>>& summary) {
    return summary;
  }

  template <class V>
  OPKILN_HOST_DEVICE static V apply(const Sum<V>& sum, V y, V g) {
    return y * (g - sum.at[0]);
  }
};

// Returns `body.operator()<Rule>()`.
template <class Body>
auto dispatch_rule(const Params& params, const Body& body) {
  return params.is_backward ? body.template operator()<Backward>()
                            : body.template operator()<Forward>();
}

}  // namespace opkiln::kernels::softmax
