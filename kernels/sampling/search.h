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
// A Row does the passes over the scores. On CUDA all threads of a team call it together.
//   top_score()                       the largest score, or NaN if any score is not allowed
//   tally(window, bins, measure)      fills the histogram and returns its total
//   tally_maxima(window, bins)        likewise, counting just the maxima of disjoint groups
//   locate(first, second)             the bins in which the running total reaches two targets
//   gather(first, second)             shortlists two windows, or returns false if they do not fit
//   sort(measure)                     the shortlist; empty in all threads but one
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/core/portability.h"
#include "kernels/math/bits.h"
#include "kernels/sampling/ranks.h"
#include "kernels/sampling/request.h"
#include "kernels/sampling/weights.h"

namespace opkiln::kernels::sampling {

// A larger shortlist overflows less often, and costs shared memory.
inline constexpr int kShortlistCapacity = 2048;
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

struct Shortlist {
  const Rank* ranks;       // descending
  const uint64_t* totals;  // running mass, each token's own included
  int size;

  // The first position at which `is_past` holds, or `size`.
  template <class Predicate>
  OPKILN_SHARED int first_where(Predicate is_past) const {
    int low = 0;
    for (int high = size; low < high;) {
      const int middle = (low + high) / 2;
      if (is_past(middle)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
  OPKILN_SHARED int reaching(uint64_t mass) const {
    return first_where([&](int i) { return totals[i] >= mass; });
  }
  OPKILN_SHARED uint64_t mass_down_to(Rank rank) const {
    return totals[first_where([&](int i) { return ranks[i] < rank; }) - 1];
  }
};

// The token at which the running total reaches `target` lies in `window`: before < target <=
// through.
struct Bracket {
  Window window;
  uint64_t target;
  uint64_t before = 0;
  uint64_t through = 0;

  template <class Bins>
  OPKILN_SHARED Bracket within(const Bins& bins, Bin bin) const {
    return {bins.window(bin.index, window), target, before + bin.before, before + bin.through};
  }
};

template <class Weights, class Row>
class Search {
 public:
  OPKILN_SHARED Search(Row& row, const Request& request, float top)
      : row_(row),
        request_(request),
        ranking_(request.vocabulary),
        mass_{Weights(top, request.temperature, ranking_.mass_bits())},
        kept_{lowest_rank(Weights::kLowestWeighted), highest_rank(top)},
        min_p_cut_(kept_.low) {
    if (request.has_min_p()) {
      const float lowest = request.min_p < 1.0f ? mass_.weights.lowest_at(request.min_p) : top;
      min_p_cut_ = greater(min_p_cut_, lowest_rank(lowest));
    }
    // Top-p weighs the tokens that min-p will drop. Nothing else does.
    if (!request.has_top_p()) kept_.low = min_p_cut_;
  }

  OPKILN_SHARED Outcome run() {
    const bool needs_mass = request_.draws || request_.has_top_p();
    if (!needs_mass && !request_.has_top_k()) return {.cut = kept_.low};

    const bool has_whole_top_k = request_.top_k <= kLargestShortlistedK && shortlist_top_k();
    if (!has_whole_top_k) {
      if (request_.has_top_k()) kept_.low = top_k_cut();
      if (!needs_mass) return {.cut = kept_.low};
      shortlist_cut_and_draw();
    }

    Shortlist list = row_.sort(mass_);
    if (list.size == 0) return {};
    if (has_whole_top_k) {
      list.size = lesser(list.size, request_.top_k);
      if (!needs_mass) return {.cut = list.ranks[list.size - 1]};
      const uint64_t total = list.totals[list.size - 1];
      aim(total, applies_min_p_last() ? list.mass_down_to(min_p_cut_) : total);
    }
    return pick(list);
  }

 private:
  OPKILN_SHARED bool applies_min_p_last() const {
    return request_.has_min_p() && request_.has_top_p();
  }

  OPKILN_SHARED bool shortlist_top_k() {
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
    return row_.gather(window, window);
  }

  // A rank with exactly k tokens at or above it, or with all of them if there are fewer.
  OPKILN_SHARED Rank top_k_cut() {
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

  OPKILN_SHARED void shortlist_cut_and_draw() {
    const auto bins = mass_.weights.mass_bins();
    const uint64_t min_p_mass =
        applies_min_p_last()
            ? row_.tally(Window{greater(min_p_cut_, kept_.low), kept_.high}, bins, mass_)
            : ~uint64_t{0};
    const bool keeps_all = kept_.low == lowest_rank(Weights::kLowestWeighted);
    aim(keeps_all ? row_.tally(WholeRow{}, bins, mass_) : row_.tally(kept_, bins, mass_),
        min_p_mass);
    narrow(bins, cut_, draw_);

    // The two windows are always either the same or disjoint.
    while (!row_.gather(draw_.window, cut_.window)) {
      const bool coincide = cut_.window.low == draw_.window.low;
      Bracket other = coincide ? draw_ : cut_;
      refine(cut_, other);
      if (coincide) {
        draw_ = other;
      } else {
        refine(draw_, draw_);
      }
    }
  }

  // Sets both targets from the mass that top-k keeps. One that is not needed follows the other.
  OPKILN_SHARED void aim(uint64_t total, uint64_t min_p_mass) {
    reach_ = request_.has_top_p() ? lesser(request_.top_p_mass(total), min_p_mass) : total;
    const uint64_t drawn = math::multiply_high(request_.random.low, reach_) + 1;
    cut_ = {kept_, request_.has_top_p() ? reach_ : drawn, 0, total};
    draw_ = {kept_, request_.draws ? drawn : reach_, 0, total};
  }

  // Both brackets have the window that was tallied last.
  template <class Bins>
  OPKILN_SHARED void narrow(const Bins& bins, Bracket& first, Bracket& second) {
    const BinPair found = row_.locate(first.target - first.before, second.target - second.before);
    const Bracket narrowed = first.within(bins, found.first);
    second = second.within(bins, found.second);
    first = narrowed;
  }

  OPKILN_SHARED void refine(Bracket& first, Bracket& second) {
    const RankBins bins(first.window);
    row_.tally(first.window, bins, mass_);
    narrow(bins, first, second);
  }

  // The list starts with the draw's window and ends with the cut's.
  OPKILN_SHARED Outcome pick(const Shortlist& list) const {
    uint64_t kept_mass = reach_;
    int chosen = list.reaching(draw_.target - draw_.before);
    Rank cut = kept_.low;
    if (request_.has_top_p()) {
      const uint64_t unlisted = cut_.through - list.totals[list.size - 1];
      const int last = list.reaching(reach_ - unlisted);
      cut = list.ranks[last];
      kept_mass = unlisted + list.totals[last];
      // The draw was aimed within `reach_`, so that it need not wait for the cut. The last kept
      // token sticks out past that, and a second random number gives the overhang its due.
      if (math::multiply_high(request_.random.high, kept_mass) >= reach_) chosen = last;
    }
    const Rank drawn = list.ranks[chosen];
    const float share = mass_.weights.weight(score_of(drawn)) / static_cast<float>(kept_mass);
    return {cut, ranking_.index_of(drawn), std::log(share)};
  }

  Row& row_;
  const Request& request_;
  Ranking ranking_;
  ByMass<Weights> mass_;
  Window kept_;  // the tokens that top-p and the draw weigh
  Rank min_p_cut_;
  uint64_t reach_ = 0;  // the kept tokens are the fewest whose mass reaches this
  Bracket cut_{};
  Bracket draw_{};
};

template <class Weights, class Row>
OPKILN_SHARED Outcome search(Row& row, const Request& request) {
  const float top = row.top_score();
  const bool has_mass = top >= Weights::kLowestWeighted && top <= math::kLargestFloat;
  if (!has_mass || request.has_nan) return {};
  return Search<Weights, Row>(row, request, top).run();
}

}  // namespace opkiln::kernels::sampling
