// The convolution and the delta rule's recurrence, in the vector instructions of one tier.

#include "kernels/linear_attention/cpu/cpu_tier.h"

#include <cstring>

#include "kernels/cpu/types.h"
#include "kernels/cpu/vectors.h"

namespace opkiln::kernels::linear_attention {
namespace {

using V = cpu::Vector<float>;
constexpr int kLanes = V::size();

// Calls `body(first, count)` for each vector's worth.
template <class Body>
void each_vector(Range range, Body body) {
  for (; range.size() >= kLanes; range.begin += kLanes) body(range.begin, kLanes);
  if (range.size() > 0) body(range.begin, range.size());
}

float sum_of(V vector) { return at::vec::vec_reduce_all<float>(std::plus<V>(), vector); }

template <class T>
void convolve_vector(const ConvParams& p, const Sequence& sequence, int channel, int count) {
  const int kept = p.width - 1;
  V taps[kMaxConvWidth];
  V inputs[kMaxConvWidth];
  for (int tap = 0; tap < p.width; ++tap) {
    float values[kLanes] = {};
    for (int i = 0; i < count; ++i) values[i] = p.weight[int64_t{channel + i} * p.width + tap];
    taps[tap] = V::loadu(values);
    inputs[tap] = tap == kept || sequence.initial_slot < 0
                      ? V(0)
                      : cpu::load(p.state_row(sequence.initial_slot, tap) + channel, count);
  }
  const V bias = p.bias == nullptr ? V(0) : cpu::load(p.bias + channel, count);
  const auto keep = [&](int slot) {
    for (int row = 0; row < kept; ++row)
      cpu::store(p.state_row(slot, row) + channel, inputs[row], count);
  };
  for (int step = 0; step < sequence.length; ++step) {
    const int64_t token = sequence.first + step;
    inputs[kept] = cpu::load(static_cast<const T*>(p.x) + token * p.x_stride + channel, count);
    V sum = bias;
    for (int tap = 0; tap < p.width; ++tap) sum = at::vec::fmadd(taps[tap], inputs[tap], sum);
    cpu::store(static_cast<T*>(p.out) + token * p.channels + channel,
               p.has_silu ? math::Activations<V>::silu(sum) : sum, count);
    for (int tap = 0; tap < kept; ++tap) inputs[tap] = inputs[tap + 1];
    if (step + 1 == sequence.checkpoint) keep(sequence.checkpoint_slot);
  }
  keep(sequence.slot);
}

// A head's values as floats, with zeros up to the end of a vector.
struct Head {
  template <class T>
  void load(const char* from, int dim) {
    each_vector({0, dim}, [&](int i, int count) {
      cpu::load(reinterpret_cast<const T*>(from) + i, count).store(values + i);
    });
  }

  V at(int i) const { return V::loadu(values + i); }

  float dot(const Head& other, int dim) const {
    V sum(0);
    for (int i = 0; i < dim; i += kLanes) sum = at::vec::fmadd(at(i), other.at(i), sum);
    return sum_of(sum);
  }

  void scale(float factor, int dim) {
    for (int i = 0; i < dim; ++i) values[i] *= factor;
  }

  float values[kMaxHeadDim] = {};
};

template <class T>
void store_head(const DeltaParams& p, const Head& out, int token, int head) {
  const int dim = p.value_dim;
  const float squares = p.norm_weight == nullptr ? 0 : out.dot(out, dim);
  const V factor(1 / std::sqrt(squares / dim + p.epsilon));
  each_vector({0, dim}, [&](int i, int count) {
    V values = out.at(i);
    if (squares != 0) {
      const V z = cpu::load(reinterpret_cast<const T*>(p.z.at(token, head)) + i, count);
      values =
          values * factor * cpu::load(p.norm_weight + i, count) * math::Activations<V>::silu(z);
    }
    cpu::store(p.out_of<T>(token, head) + i, values, count);
  });
}

// Both products are taken with the old state, which is then read and written once more.
template <class T>
__attribute__((flatten)) void recur(const DeltaParams& p, const Sequence& sequence, int head) {
  const int dim = p.key_dim;
  const size_t bytes = sizeof(float) * p.value_dim * dim;
  float* state = p.state_of(sequence.slot, head);
  if (sequence.initial_slot < 0) std::memset(state, 0, bytes);
  const float* old = sequence.initial_slot < 0 ? state : p.state_of(sequence.initial_slot, head);
  Head q;
  Head k;
  Head out;
  for (int step = 0; step < sequence.length; ++step, old = state) {
    const int token = sequence.first + step;
    q.load<T>(p.q.at(token, p.key_head_of(head)), dim);
    k.load<T>(p.k.at(token, p.key_head_of(head)), dim);
    q.scale(p.normalizes ? p.scale / std::sqrt(q.dot(q, dim) + p.epsilon) : p.scale, dim);
    if (p.normalizes) k.scale(1 / std::sqrt(k.dot(k, dim) + p.epsilon), dim);
    const float qk = q.dot(k, dim);
    const Gates gates = p.gates_of<T>(token, head);
    const float decay = gates.decay();
    const auto* v = reinterpret_cast<const T*>(p.v.at(token, head));
    for (int row = 0; row < p.value_dim; ++row) {
      const int64_t first = int64_t{row} * dim;
      V with_k(0);
      V with_q(0);
      each_vector({0, dim}, [&](int i, int count) {
        const V values = cpu::load(old + first + i, count);
        with_k = at::vec::fmadd(values, k.at(i), with_k);
        with_q = at::vec::fmadd(values, q.at(i), with_q);
      });
      const float delta = gates.beta * (static_cast<float>(v[row]) - decay * sum_of(with_k));
      out.values[row] = decay * sum_of(with_q) + delta * qk;
      each_vector({0, dim}, [&](int i, int count) {
        const V decayed = cpu::load(old + first + i, count) * V(decay);
        cpu::store(state + first + i, at::vec::fmadd(k.at(i), V(delta), decayed), count);
      });
    }
    store_head<T>(p, out, token, head);
    if (step + 1 == sequence.checkpoint)
      std::memcpy(p.state_of(sequence.checkpoint_slot, head), state, bytes);
  }
}

}  // namespace

template <>
__attribute__((flatten)) void convolve<cpu::Tier::OPKILN_TIER>(const ConvParams& params,
                                                               const Sequence& sequence,
                                                               Range channels) {
  cpu::Floats::dispatch(params.dtype, [&]<class T>() {
    each_vector(channels,
                [&](int first, int count) { convolve_vector<T>(params, sequence, first, count); });
  });
}

template <>
void run_head<cpu::Tier::OPKILN_TIER>(const DeltaParams& params, const Sequence& sequence,
                                      int head) {
  cpu::Floats::dispatch(params.dtype, [&]<class T>() { recur<T>(params, sequence, head); });
}

}  // namespace opkiln::kernels::linear_attention
