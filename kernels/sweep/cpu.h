// Runs a sweep on the CPU. For files that are compiled once per tier.
//
// Threads take whole groups if there are enough, and pieces otherwise. Either way the pieces'
// summaries merge in the same tree, so the bits do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"
#include "kernels/sweep/cpu_forms.h"

namespace opkiln::kernels::sweep {
inline namespace CPU_CAPABILITY {

template <class Form, class Leaf>
typename Form::Total merge_pieces(const Form& form, int64_t begin, int64_t end, const Leaf& leaf) {
  if (end - begin == 1) return leaf(begin);
  const int64_t middle = (begin + end) / 2;
  return form.merge(merge_pieces(form, begin, middle, leaf), merge_pieces(form, middle, end, leaf));
}

template <Traits kRule, class Form>
void sweep_groups(const Form& form) {
  const int64_t pieces = form.pieces();
  // Finishing a group is a long chain of dependent steps, so several short ones do it side by side.
  constexpr int64_t kMaxTogether = 8;
  const int64_t together = std::clamp<int64_t>(1024 / form.piece_size(), 1, kMaxTogether);
  cpu::parallel_for(form.groups(), pieces * form.piece_size(), [&](int64_t begin, int64_t end) {
    typename Form::Total totals[kMaxTogether];
    typename Form::Factors factors[kMaxTogether];
    for (; begin < end; begin += together) {
      const int64_t count = min(together, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (kRule.summarizes) {
          const auto leaf = [&](int64_t piece) { return form.summarize(begin + i, piece); };
          totals[i] = pieces == 1 ? leaf(0) : merge_pieces(form, 0, pieces, leaf);
        } else {
          totals[i] = form.empty();
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        factors[i] = form.finish(begin + i, totals[i], /*records=*/kRule.summarizes);
      }
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t piece = 0; piece < pieces; ++piece) form.map(begin + i, piece, factors[i]);
      }
    }
  });
}

template <Traits kRule, class Form>
void sweep_pieces(const Form& form) {
  const int64_t groups = form.groups();
  const int64_t pieces = form.pieces();
  const auto each_piece = [&](const auto& body) {
    cpu::parallel_for(groups * pieces, form.piece_size(), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) body(task % groups, task / groups);
    });
  };
  std::vector<typename Form::Factors> factors(groups);
  if constexpr (!kRule.factors_need_summary) {
    for (int64_t group = 0; group < groups; ++group) {
      factors[group] = form.finish(group, form.empty(), /*records=*/false);
    }
  }
  const auto map = [&](int64_t group, int64_t piece) { form.map(group, piece, factors[group]); };

  if constexpr (kRule.summarizes) {
    std::vector<typename Form::Total> totals(groups * pieces);
    each_piece([&](int64_t group, int64_t piece) {
      totals[group * pieces + piece] = form.summarize(group, piece);
      if constexpr (!kRule.factors_need_summary) map(group, piece);
    });
    for (int64_t group = 0; group < groups; ++group) {
      const auto leaf = [&](int64_t piece) { return totals[group * pieces + piece]; };
      factors[group] = form.finish(group, merge_pieces(form, 0, pieces, leaf), /*records=*/true);
    }
  }
  if constexpr (kRule.factors_need_summary || !kRule.summarizes) each_piece(map);
}

template <template <class> class Rule, class Params>
void run(const Params& params) {
  cpu::Floats::dispatch_with_float64(params.operands.dtype, [&]<class T>() {
    const auto sweep = [](const auto& form) {
      if (form.pieces() == 1 || form.groups() >= 4 * cpu::thread_count()) {
        return sweep_groups<Rule<T>::kTraits>(form);
      }
      sweep_pieces<Rule<T>::kTraits>(form);
    };
    if (params.operands.lines.form == Lines::Form::kRuns) {
      return sweep(CpuRuns<Rule<T>, Params>(params));
    }
    sweep(CpuColumns<Rule<T>, Params>(params));
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace opkiln::kernels::sweep
