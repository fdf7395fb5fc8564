// Sampling on the CPU: threads share out the rows, and each runs search.h over its own.
//
// A row is cut into groups of adjacent scores. Their maxima bound the top-k cut, and let later
// passes skip every group that lies wholly under the window.

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/cpu/types.h"
#include "kernels/sampling/sampling.h"
#include "kernels/sampling/search.h"

namespace opkiln::kernels::sampling {
namespace {

// Smaller groups skip more, but leave more maxima to go through.
constexpr int32_t kGroupSize = 32;
// Fewer scores than this do not repay waking another thread.
constexpr int64_t kScoresPerTask = 16384;

template <class T, class Weights>
class CpuRow {
 public:
  explicit CpuRow(int32_t vocabulary)
      : vocabulary_(vocabulary), ranking_(vocabulary), maxima_(ceil_div(vocabulary, kGroupSize)) {}

  void open(const T* scores) { scores_ = scores; }

  // Works on keys: integer maxima vectorise, and NaNs land past the infinities.
  float top_score() {
    uint32_t lowest = UINT32_MAX;
    uint32_t highest = math::ordered_key(Weights::kWeightless);
    for (int32_t group = 0; group < std::ssize(maxima_); ++group) {
      uint32_t largest = 0;
      for (int32_t i = group * kGroupSize, end = group_end(group); i < end; ++i) {
        const uint32_t key = math::ordered_key(static_cast<float>(scores_[i]));
        largest = max(largest, key);
        lowest = min(lowest, key);
      }
      maxima_[group] = math::value_of_key(largest);
      highest = max(highest, largest);
    }
    return lowest < math::ordered_key(Weights::kWeightless) ? math::kNan
                                                            : math::value_of_key(highest);
  }

  template <class Range, class Bins, class Measure>
  uint64_t tally(Range window, Bins bins, Measure measure) {
    histogram_.fill(0);
    for_each_in(window, [&](float score, Rank rank) {
      histogram_[bins.bin(score, rank)] += measure(score);
    });
    return accumulate();
  }

  template <class Bins>
  uint64_t tally_maxima(Window window, Bins bins) {
    histogram_.fill(0);
    for (const float score : maxima_) {
      if (window.may_contain(score)) ++histogram_[bins.bin(score, 0)];
    }
    return accumulate();
  }

  BinPair locate(uint64_t first, uint64_t second) const {
    const auto find = [&](uint64_t target) {
      const auto index =
          std::lower_bound(histogram_.begin(), histogram_.end(), target) - histogram_.begin();
      return Bin{static_cast<int>(index), index > 0 ? histogram_[index - 1] : 0, histogram_[index]};
    };
    return {find(first), find(second)};
  }

  bool gather(Window top) { return gather(top, top); }

  bool gather(Window first, Window second) {
    size_ = 0;
    const auto add = [&](float /*score*/, Rank rank) {
      if (size_ < kShortlistCapacity) ranks_[size_] = rank;
      ++size_;
    };
    for_each_in(first, add);
    if (second.low != first.low) for_each_in(second, add);
    return size_ <= kShortlistCapacity;
  }

  Outcome conclude(const Decision<Weights>& decision, const Request& request) {
    const ByMass<Weights> mass = decision.mass(request);
    std::sort(ranks_.begin(), ranks_.begin() + size_, std::greater<>());
    std::transform_inclusive_scan(ranks_.begin(), ranks_.begin() + size_, totals_.begin(),
                                  std::plus<>(), [&](Rank rank) { return mass(score_of(rank)); });
    return decision.make(request, {ranks_.data(), totals_.data(), size_});
  }

  void write_filtered(float* out, Rank cut, float temperature) const {
    for (int32_t i = 0; i < vocabulary_; ++i) {
      const auto logit = static_cast<float>(scores_[i]);
      out[i] = filtered_logit(logit, ranking_.rank(logit, i), cut, temperature);
    }
  }

 private:
  int32_t group_end(int32_t group) const { return min((group + 1) * kGroupSize, vocabulary_); }

  static bool lies_under(float score, Window window) { return score < score_of(window.low); }
  static bool lies_under(float score, WholeRow /*row*/) { return score == Weights::kWeightless; }

  template <class Range, class Visit>
  void for_each_in(Range window, Visit visit) const {
    for (int32_t group = 0; group < std::ssize(maxima_); ++group) {
      if (lies_under(maxima_[group], window)) continue;
      for (int32_t i = group * kGroupSize, end = group_end(group); i < end; ++i) {
        const auto score = static_cast<float>(scores_[i]);
        if (!window.may_contain(score)) continue;
        const Rank rank = ranking_.rank(score, i);
        if (window.contains(rank)) visit(score, rank);
      }
    }
  }

  uint64_t accumulate() {
    std::partial_sum(histogram_.begin(), histogram_.end(), histogram_.begin());
    return histogram_.back();
  }

  const T* scores_ = nullptr;
  int32_t vocabulary_;
  Ranking ranking_;
  std::vector<float> maxima_;
  std::array<uint64_t, kBins> histogram_{};
  std::array<Rank, kShortlistCapacity> ranks_{};
  std::array<uint64_t, kShortlistCapacity> totals_{};
  int size_ = 0;
};

template <class T, class Weights>
void run_rows(const Params& params, int64_t begin, int64_t end) {
  CpuRow<T, Weights> row(params.vocabulary);
  for (int64_t index = begin; index < end; ++index) {
    row.open(static_cast<const T*>(params.scores) + index * params.row_stride);
    const Request request(params, index);
    const Outcome outcome = search<Weights>(row, request);
    if (request.draws) {
      outcome.store(params, index);
    } else {
      row.write_filtered(params.filtered + index * params.vocabulary, outcome.cut,
                         request.temperature);
    }
  }
}

}  // namespace

void run_cpu(const Params& params) {
  const int64_t rows_per_task = ceil_div<int64_t>(kScoresPerTask, params.vocabulary + kBins);
  cpu::Floats::dispatch(params.dtype, [&]<class T>() {
    dispatch_weights(params.from_probs, params.temperature.data != nullptr, [&]<class Weights>() {
      at::parallel_for(0, params.batch, rows_per_task, [&](int64_t begin, int64_t end) {
        run_rows<T, Weights>(params, begin, end);
      });
    });
  });
}

}  // namespace opkiln::kernels::sampling
