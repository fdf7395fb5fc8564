// The last step of sampling: from a sorted shortlist to a token. search.h prepares both.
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

struct Shortlist {
  const Rank* ranks;       // descending
  const uint64_t* totals;  // running mass, each token's own included
  int size;

  // The first position at which `is_past` holds, or `size`.
  template <class Predicate>
  OPKILN_HOST_DEVICE int first_where(Predicate is_past) const {
#ifdef __CUDA_ARCH__
    // The warp tries 32 places at once: the ends of runs of 64, then of 2, then what is left.
    static_assert(kShortlistCapacity <= 32 * 64);
    int low = 0;
#pragma unroll
    for (const int run : {64, 2}) {
      const int probe = low + (threadIdx.x % 32 + 1) * run - 1;
      low += run * __popc(__ballot_sync(0xffffffffu, probe < size && !is_past(probe)));
    }
    return low + (low < size && !is_past(low) ? 1 : 0);
#else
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
#endif
  }
  OPKILN_HOST_DEVICE int reaching(uint64_t mass) const {
    return first_where([&](int i) { return totals[i] >= mass; });
  }
  OPKILN_HOST_DEVICE uint64_t mass_down_to(Rank rank) const {
    return totals[first_where([&](int i) { return ranks[i] < rank; }) - 1];
  }
};

// The running masses at which the kept tokens end, and at which the drawn token lies.
struct Targets {
  uint64_t reach;
  uint64_t drawn;

  // `total` is the mass that top-k keeps.
  OPKILN_HOST_DEVICE static Targets of(const Request& request, uint64_t total,
                                       uint64_t min_p_mass) {
    const uint64_t reach = request.has_top_p() ? min(request.top_p_mass(total), min_p_mass) : total;
    return {reach, math::multiply_high(request.random.low, reach) + 1};
  }
};

// What there is to know about a row besides its shortlist. It holds no pointer, so another kernel
// can take it up.
template <class Weights>
struct Decision {
  float top;
  Rank min_p_cut;
  // Either the list holds all that top-k keeps, and the rest of this struct is not set; or it holds
  // the window of the draw and then, if it is needed, the window of the cut.
  bool has_whole_top_k;
  bool needs_cut;
  Targets targets;
  uint64_t mass_before_list;
  uint64_t mass_through_list;

  OPKILN_HOST_DEVICE ByMass<Weights> mass(const Request& request) const {
    return {Weights(top, request.temperature, Ranking(request.vocabulary).mass_bits())};
  }

  OPKILN_HOST_DEVICE Outcome make(const Request& request, Shortlist list) const {
    Targets aim = targets;
    uint64_t before = mass_before_list;
    uint64_t unlisted = mass_through_list - list.totals[list.size - 1];
    if (has_whole_top_k) {
      list.size = min(list.size, request.top_k);
      if (!request.needs_mass()) return {.cut = list.ranks[list.size - 1]};
      const uint64_t total = list.totals[list.size - 1];
      aim = Targets::of(request, total,
                        request.applies_min_p_last() ? list.mass_down_to(min_p_cut) : total);
      before = unlisted = 0;
    }

    Outcome outcome;
    uint64_t kept_mass = aim.reach;
    int chosen = request.draws ? list.reaching(aim.drawn - before) : 0;
    if (has_whole_top_k ? request.has_top_p() : needs_cut) {
      const int last = list.reaching(aim.reach - unlisted);
      outcome.cut = list.ranks[last];
      kept_mass = unlisted + list.totals[last];
      // The draw was aimed within the reach, so that it need not wait for the cut. The last kept
      // token sticks out past that, and a second random number gives the overhang its due.
      if (math::multiply_high(request.random.high, kept_mass) >= aim.reach) chosen = last;
    }
    const Rank drawn = list.ranks[chosen];
    outcome.token = Ranking(request.vocabulary).index_of(drawn);
    outcome.logprob =
        std::log(mass(request).weights.weight(score_of(drawn)) / static_cast<float>(kept_mass));
    return outcome;
  }
};

}  // namespace opkiln::kernels::sampling
