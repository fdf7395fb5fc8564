// The sampling algorithm, shared by the CPU and both CUDA paths.
//
// Go through a row in rank order and keep a running total. Top-k, top-p and the draw then all ask
// one question: at which token does the total reach a target? Histograms bracket that token until
// few enough candidates remain for a *shortlist*, and only the shortlist is sorted.
//
//   Small k    The k-th largest of some group maxima is a lower bound on the k-th score. All that
//              lies above it is the shortlist, and no other token is ever weighed.
//   Otherwise  Count histograms find the top-k cut, if there is one. One mass histogram brackets
//              the top-p cut and the draw, and the tokens of those two bins are the shortlist.
//
// A shortlist that overflows sends the first route to the second, and the second to finer bins.
// The routes answer the same question in exact integers, so they give the same token.
//
// A Row does the passes over the scores. On CUDA all threads of a cluster call it together.
//   top_score()                       the largest score, or NaN if any score is not allowed
//   tally(window, bins, measure)      fills the histogram and returns its total
//   tally_maxima(window, bins)        likewise, counting just the maxima of disjoint groups
//   locate(first, second)             the bins in which the running total reaches two targets
//   gather(first, second)             shortlists two windows, or returns false if they do not fit
//   gather(top)                       likewise for one window, which reaches the top score
//   conclude(decision, request)       sorts the shortlist and makes the decision (decision.h)
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"
#include "kernels/math/bits.h"
#include "kernels/sampling/decision.h"
#include "kernels/sampling/ranks.h"
#include "kernels/sampling/request.h"
#include "kernels/sampling/weights.h"

namespace opkiln::kernels::sampling {

// The bound from group maxima lets more than k tokens through, so it needs some room.
inline constexpr int kLargestShortlistedK = kShortlistCapacity * 3 / 4;

// A bin, with the running total before it and through it.
struct Bin {
  int index;
  uint64_t before;
  uint64_t through;
};

struct BinPair {
  Bin first;
  Bin second;
};

// The token at which the running total reaches `target` lies in `window`: before < target <=
// through.
struct Bracket {
  Window window;
  uint64_t target;
  uint64_t before = 0;
  uint64_t through = 0;

  template <class Bins>
  OPKILN_HOST_DEVICE Bracket within(const Bins& bins, Bin bin) const {
    return {bins.window(bin.index, window), target, before + bin.before, before + bin.through};
  }
};

template <class Weights, class Row>
class Search {
 public:
  OPKILN_HOST_DEVICE Search(Row& row, const Request& request, float top)
      : row_(row),
        request_(request),
        kept_{lowest_rank(Weights::kLowestWeighted), highest_rank(top)},
        decision_{.top = top, .min_p_cut = kept_.low},
        mass_(decision_.mass(request)) {
    if (request.has_min_p()) {
      const float lowest = request.min_p < 1.0f ? mass_.weights.lowest_at(request.min_p) : top;
      decision_.min_p_cut = max(kept_.low, lowest_rank(lowest));
      if (!request.applies_min_p_last()) kept_.low = decision_.min_p_cut;
    }
  }

  OPKILN_HOST_DEVICE Outcome run() {
    if (!request_.needs_mass() && !request_.has_top_k()) return {.cut = kept_.low};

    decision_.has_whole_top_k = request_.top_k <= kLargestShortlistedK && shortlist_top_k();
    if (!decision_.has_whole_top_k) {
      if (request_.has_top_k()) kept_.low = top_k_cut();
      if (!request_.needs_mass()) return {.cut = kept_.low};
      shortlist_cut_and_draw();
    }
    return row_.conclude(decision_, request_);
  }

 private:
  OPKILN_HOST_DEVICE bool shortlist_top_k() {
    const auto k = static_cast<uint64_t>(request_.top_k);
    Window window = kept_;
    if (k == 1) {
      window.low = lowest_rank(score_of(kept_.high));
    } else if (request_.has_top_k()) {
      const auto bins = mass_.weights.count_bins();
      if (row_.tally_maxima(kept_, bins) >= k) {
        window.low = bins.window(row_.locate(k, k).first.index, kept_).low;
      }
    }
    return row_.gather(window);
  }

  // A rank with exactly k tokens at or above it, or with all of them if there are fewer.
  OPKILN_HOST_DEVICE Rank top_k_cut() {
    Bracket kth{kept_, static_cast<uint64_t>(request_.top_k)};
    const auto bins = mass_.weights.count_bins();
    if (row_.tally(kept_, bins, ByCount{}) <= kth.target) return kept_.low;
    narrow(bins, kth, kth);
    while (kth.through != kth.target) {
      const RankBins finer(kth.window);
      row_.tally(kth.window, finer, ByCount{});
      narrow(finer, kth, kth);
    }
    return kth.window.low;
  }

  OPKILN_HOST_DEVICE void shortlist_cut_and_draw() {
    const auto bins = mass_.weights.mass_bins();
    uint64_t min_p_mass = ~uint64_t{0};
    if (request_.applies_min_p_last()) {
      min_p_mass = row_.tally(Window{max(decision_.min_p_cut, kept_.low), kept_.high}, bins, mass_);
    }
    const bool keeps_all = kept_.low == lowest_rank(Weights::kLowestWeighted);
    const uint64_t total =
        keeps_all ? row_.tally(WholeRow{}, bins, mass_) : row_.tally(kept_, bins, mass_);
    const Targets targets = Targets::of(request_, total, min_p_mass);

    // A bracket that is not needed follows the other.
    Bracket cut{kept_, request_.has_top_p() ? targets.reach : targets.drawn};
    Bracket draw{kept_, request_.draws ? targets.drawn : targets.reach};
    narrow(bins, cut, draw);
    decision_.needs_cut =
        request_.has_top_p() && (request_.needs_kept_mass || may_draw_overhang(cut));
    if (!decision_.needs_cut) cut = draw;

    // The two windows are always either the same or disjoint.
    while (!row_.gather(draw.window, cut.window)) {
      const bool coincide = cut.window.low == draw.window.low;
      Bracket other = coincide ? draw : cut;
      refine(cut, other);
      if (coincide) {
        draw = other;
      } else {
        refine(draw, draw);
      }
    }
    decision_.targets = targets;
    decision_.mass_before_list = draw.before;
    decision_.mass_through_list = cut.through;
  }

  // For a token alone, the exact cut matters only if the draw could fall on its overhang.
  OPKILN_HOST_DEVICE bool may_draw_overhang(const Bracket& cut) const {
    const auto falls_on = [&](uint64_t overhang) {
      return math::multiply_high(request_.random.high, cut.target + overhang) >= cut.target;
    };
    // It is at most the rest of the window, and at most one token, with room for rounding.
    const uint64_t rest = cut.through - cut.target;
    return falls_on(rest) && falls_on(min(rest, 2 * mass_(score_of(cut.window.high)) + 1));
  }

  // Both brackets have the window that was tallied last.
  template <class Bins>
  OPKILN_HOST_DEVICE void narrow(const Bins& bins, Bracket& first, Bracket& second) {
    const BinPair found = row_.locate(first.target - first.before, second.target - second.before);
    const Bracket narrowed = first.within(bins, found.first);
    second = second.within(bins, found.second);
    first = narrowed;
  }

  OPKILN_HOST_DEVICE void refine(Bracket& first, Bracket& second) {
    const RankBins bins(first.window);
    row_.tally(first.window, bins, mass_);
    narrow(bins, first, second);
  }

  Row& row_;
  const Request& request_;
  Window kept_;  // the tokens that top-p and the draw weigh
  Decision<Weights> decision_;
  ByMass<Weights> mass_;
};

template <class Weights, class Row>
OPKILN_HOST_DEVICE Outcome search(Row& row, const Request& request) {
  const float top = row.top_score();
  const bool has_mass = top >= Weights::kLowestWeighted && top <= math::kLargestFloat;
  if (!has_mass || request.has_nan) return {};
  return Search<Weights, Row>(row, request, top).run();
}

}  // namespace opkiln::kernels::sampling
