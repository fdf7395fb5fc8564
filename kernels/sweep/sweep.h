// A sweep summarizes each line of a tensor, and then maps each element with its line's summary.
// Softmax, batch norm and their derivatives are all sweeps, and differ only in their rule.
//
// A rule is a class template over the stored type T. V is a value on CUDA and a SIMD vector of them
// on the CPU; S is Compute<T>. A rule derives from `Rule` below and supplies:
//
//   Summary<V> summarize(V center, const V (&x)[N], const V (&g)[N])   of N elements of a line
//   Summary<V> merge(Summary<V> a, Summary<V> b)
//   Factors<S> factors(params, line, Summary<S>)
//   V apply(Factors<V>, V x, V g)
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::sweep {

// How lines lie in a dense tensor of shape [outer, middle, inner]. All sizes are positive.
struct Lines {
  enum class Form : uint8_t {
    kRuns,     // line m is [:, m, :], which is `outer` runs of neighbouring elements
    kColumns,  // line o * inner + i is [o, :, i]
  };

  Form form;
  int64_t outer;
  int64_t middle;
  int64_t inner;

  // One for each place in the other two dimensions.
  static Lines along_middle(int64_t outer, int64_t middle, int64_t inner) {
    return inner == 1 ? Lines{Form::kRuns, 1, outer, middle}
                      : Lines{Form::kColumns, outer, middle, inner};
  }

  // One for each place in the middle dimension.
  static Lines across_middle(int64_t outer, int64_t middle, int64_t inner) {
    if (middle == 1) return {Form::kRuns, 1, 1, outer * inner};
    return inner == 1 ? Lines{Form::kColumns, 1, outer, middle}
                      : Lines{Form::kRuns, outer, middle, inner};
  }

  // With each run as a line of its own, which is line % middle of these.
  Lines run_by_run() const { return {Form::kRuns, 1, outer * middle, inner}; }

  OPKILN_HOST_DEVICE int64_t count() const { return form == Form::kRuns ? middle : outer * inner; }
  OPKILN_HOST_DEVICE int64_t length() const { return form == Form::kRuns ? outer * inner : middle; }
};

// The part of a family's Params that the sweep reads. The three tensors are dense, 16-byte aligned
// and of one dtype.
struct Operands {
  DType dtype;
  Lines lines;
  const void* x;
  const void* g;  // a derivative's incoming gradient
  void* out;
};

template <class V, int kSize>
struct Values {
  V at[kSize];
};

// What a planner needs to know of a rule.
struct Traits {
  int inputs = 1;
  int summary_size = 1;
  int factor_count = 1;
  bool summarizes = true;
  bool factors_need_summary = true;  // if not, one pass does everything
};

// With nothing to summarize, a sweep of runs can go through memory in order. A short run would not
// repay working out factors for it alone.
inline bool goes_run_by_run(const Lines& lines, DType dtype, const Traits& rule) {
  return !rule.summarizes && lines.form == Lines::Form::kRuns &&
         lines.inner * size_of(dtype) >= 1024;
}

// The sizes, and what most rules need not change.
template <class T, Traits kGiven>
struct Rule {
  using Stored = T;
  using S = Compute<T>;
  static constexpr Traits kTraits = kGiven;
  template <class V>
  using Summary = Values<V, kGiven.summary_size>;
  template <class V>
  using Factors = Values<V, kGiven.factor_count>;

  // The summary of no elements.
  template <class V>
  OPKILN_HOST_DEVICE static Summary<V> empty() {
    Summary<V> summary;
    for (V& value : summary.at) value = V(S{0});
    return summary;
  }

  template <class V>
  OPKILN_HOST_DEVICE static Summary<V> merge(Summary<V> a, const Summary<V>& b) {
    for (int i = 0; i < kGiven.summary_size; ++i) a.at[i] = a.at[i] + b.at[i];
    return a;
  }

  // A value of the line that `summarize` needs.
  template <class Params>
  OPKILN_HOST_DEVICE static S center(const Params& /*params*/, int64_t /*line*/) {
    return 0;
  }

  // Called once for each line, to write results that belong to the whole line.
  template <class Params>
  OPKILN_HOST_DEVICE static void record(const Params& /*params*/, int64_t /*line*/,
                                        const Summary<S>& /*summary*/) {}
};

// The sum of term(i) for kCount values of i, added in pairs. Equal terms give an exact sum when
// kCount is a power of two.
template <int kCount, int kFirst = 0, class Term>
OPKILN_HOST_DEVICE auto sum_of(const Term& term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    return sum_of<kCount / 2, kFirst>(term) +
           sum_of<kCount - kCount / 2, kFirst + kCount / 2>(term);
  }
}

}  // namespace opkiln::kernels::sweep
