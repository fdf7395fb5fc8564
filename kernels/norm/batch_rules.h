// Batch norm and its derivatives as rules of a sweep. The mean is always subtracted before anything
// is multiplied or squared, so a large mean costs no accuracy.
#pragma once

#include <cmath>

#include "kernels/math/activations.h"
#include "kernels/norm/batch_norm.h"

namespace opkiln::kernels::norm {

using sweep::Traits;
using sweep::Values;

template <class S>
OPKILN_HOST_DEVICE S inverse_deviation(const BatchParams& params, S variance) {
  return 1 / std::sqrt(variance + static_cast<S>(params.epsilon));
}

template <class S>
OPKILN_HOST_DEVICE void write_results(const BatchParams& params, int64_t channel, S first,
                                      S second) {
  static_cast<S*>(params.results[0])[channel] = first;
  static_cast<S*>(params.results[1])[channel] = second;
}

// (x - mean) * scale + beta.
template <class T, Traits kTraits>
struct Normalizing : sweep::Rule<T, kTraits> {
  using S = Compute<T>;

  OPKILN_HOST_DEVICE static Values<S, 3> factors_from(const BatchParams& params, int64_t channel,
                                                      S mean, S variance) {
    return {mean, params.gamma.at<T>(channel) * inverse_deviation(params, variance),
            params.beta.at<T>(channel)};
  }

  template <class V>
  OPKILN_HOST_DEVICE static V apply(const Values<V, 3>& factors, V x, V /*g*/) {
    return math::Arithmetic<V>::fma(x - factors.at[0], factors.at[1], factors.at[2]);
  }
};

template <class T>
struct Infer
    : Normalizing<T,
                  Traits{.factor_count = 3, .summarizes = false, .factors_need_summary = false}> {
  OPKILN_HOST_DEVICE static auto factors(const BatchParams& params, int64_t channel,
                                         const Values<Compute<T>, 1>& /*summary*/) {
    return Infer::factors_from(params, channel, params.mean.at<T>(channel),
                               params.variance.at<T>(channel));
  }
};

// The summary is the count, the mean, and the sum of squared distances from that mean. They merge
// by the formula of Chan, Golub and LeVeque.
template <class T>
struct Train : Normalizing<T, Traits{.summary_size = 3, .factor_count = 3}> {
  using S = Compute<T>;
  template <class V>
  using Moments = Values<V, 3>;

  template <class V, int kCount>
  OPKILN_HOST_DEVICE static Moments<V> summarize(V /*center*/, const V (&x)[kCount],
                                                 const V (&/*g*/)[kCount]) {
    const V mean = sweep::sum_of<kCount>([&](int i) { return x[i]; }) * V(S{1} / kCount);
    V squares(S{0});
    for (const V& value : x)
      squares = math::Arithmetic<V>::fma(value - mean, value - mean, squares);
    return {V(S{kCount}), mean, squares};
  }

  template <class V>
  OPKILN_HOST_DEVICE static Moments<V> merge(const Moments<V>& a, const Moments<V>& b) {
    using M = math::Arithmetic<V>;
    const V count = a.at[0] + b.at[0];
    const V gap = b.at[1] - a.at[1];
    const V shift = gap * (b.at[0] / M::max(count, V(S{1})));
    return {count, a.at[1] + shift, M::fma(gap * a.at[0], shift, a.at[2] + b.at[2])};
  }

  OPKILN_HOST_DEVICE static void record(const BatchParams& params, int64_t channel,
                                        const Moments<S>& moments) {
    write_results(params, channel, moments.at[1], variance_of(params, moments));
  }

  OPKILN_HOST_DEVICE static auto factors(const BatchParams& params, int64_t channel,
                                         const Moments<S>& moments) {
    return Train::factors_from(params, channel, moments.at[1], variance_of(params, moments));
  }

 private:
  OPKILN_HOST_DEVICE static S variance_of(const BatchParams& params, const Moments<S>& moments) {
    return moments.at[2] / static_cast<S>(params.operands.lines.length());
  }
};

// The summary is the sums of g * (x - mean) and of g.
template <class T, int kFactorCount, bool kIsTraining>
struct Differentiating : sweep::Rule<T, Traits{.inputs = 2,
                                               .summary_size = 2,
                                               .factor_count = kFactorCount,
                                               .factors_need_summary = kIsTraining}> {
  using S = Compute<T>;

  OPKILN_HOST_DEVICE static S center(const BatchParams& params, int64_t channel) {
    return params.mean.at<T>(channel);
  }

  template <class V, int kCount>
  OPKILN_HOST_DEVICE static Values<V, 2> summarize(V mean, const V (&x)[kCount],
                                                   const V (&g)[kCount]) {
    return {sweep::sum_of<kCount>([&](int i) { return g[i] * (x[i] - mean); }),
            sweep::sum_of<kCount>([&](int i) { return g[i]; })};
  }

  OPKILN_HOST_DEVICE static void record(const BatchParams& params, int64_t channel,
                                        const Values<S, 2>& sums) {
    write_results(params, channel, sums.at[0] * inverse(params, channel), sums.at[1]);
  }

  OPKILN_HOST_DEVICE static S inverse(const BatchParams& params, int64_t channel) {
    return inverse_deviation(params, params.variance.at<T>(channel));
  }
};

template <class T>
struct InferBackward : Differentiating<T, 1, false> {
  using S = Compute<T>;

  OPKILN_HOST_DEVICE static Values<S, 1> factors(const BatchParams& params, int64_t channel,
                                                 const Values<S, 2>& /*sums*/) {
    return {params.gamma.at<T>(channel) * InferBackward::inverse(params, channel)};
  }

  template <class V>
  OPKILN_HOST_DEVICE static V apply(const Values<V, 1>& scale, V /*x*/, V g) {
    return g * scale.at[0];
  }
};

// g * scale + (x - mean) * slope + offset. The last two terms are what flows through the batch's
// variance and mean, both from the result and from the statistics that were returned.
template <class T>
struct TrainBackward : Differentiating<T, 4, true> {
  using S = Compute<T>;

  OPKILN_HOST_DEVICE static Values<S, 4> factors(const BatchParams& params, int64_t channel,
                                                 const Values<S, 2>& sums) {
    const S share = 1 / static_cast<S>(params.operands.lines.length());
    const S inverse = TrainBackward::inverse(params, channel);
    const S scale = params.gamma.at<T>(channel) * inverse;
    const S slope =
        2 * params.grad_variance.at<T>(channel) - sums.at[0] * inverse * scale * inverse;
    const S offset = params.grad_mean.at<T>(channel) - sums.at[1] * scale;
    return {params.mean.at<T>(channel), scale, slope * share, offset * share};
  }

  template <class V>
  OPKILN_HOST_DEVICE static V apply(const Values<V, 4>& factors, V x, V g) {
    using M = math::Arithmetic<V>;
    return M::fma(g, factors.at[1], M::fma(x - factors.at[0], factors.at[2], factors.at[3]));
  }
};

// Returns `body.operator()<Rule>()`.
template <class Body>
auto dispatch_rule(const BatchParams& params, const Body& body) {
  if (params.mode == Mode::kInfer) return body.template operator()<Infer>();
  if (params.mode == Mode::kTrain) return body.template operator()<Train>();
  if (params.mode == Mode::kInferBackward) return body.template operator()<InferBackward>();
  return body.template operator()<TrainBackward>();
}

}  // namespace opkiln::kernels::norm
