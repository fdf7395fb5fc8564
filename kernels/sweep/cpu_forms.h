// A sweep's inner loops on the CPU. For files that are compiled once per tier.
//
// Each form divides the lines into groups, and a group's elements into pieces that stay in the
// second-level cache. A Total is the summaries of a group.
#pragma once

#include <array>
#include <utility>

#include "kernels/cpu/vectors.h"
#include "kernels/sweep/sweep.h"

namespace opkiln::kernels::sweep {
inline namespace CPU_CAPABILITY {

template <class Rule, class Params>
class CpuForm {
 protected:
  using T = typename Rule::Stored;
  using S = typename Rule::S;
  using V = cpu::Vector<T>;
  using Summary = typename Rule::template Summary<V>;
  using VectorFactors = typename Rule::template Factors<V>;
  static constexpr int kLanes = V::size();
  // Vectors that are summarized together, which spreads the cost of a merge.
  static constexpr int kBatch = 8;
  static constexpr int64_t kAhead = 2048 / sizeof(T);
  // With two wide inputs there is so little arithmetic that prefetches only get in the loads' way.
  static constexpr bool kPrefetches = Rule::kTraits.inputs == 1 || sizeof(T) == 2;

  explicit CpuForm(const Params& params)
      : params_(params),
        lines_(params.operands.lines),
        x_(static_cast<const T*>(params.operands.x)),
        g_(Rule::kTraits.inputs == 2 ? static_cast<const T*>(params.operands.g) : x_),
        out_(static_cast<T*>(params.operands.out)) {}

  // Of kCount vectors that lie `step` apart, of which `lanes` lanes exist.
  template <int kCount>
  OPKILN_HOST_DEVICE Summary summary_at(int64_t offset, int64_t step, V center, int lanes) const {
    V x[kCount];
    V g[kCount];
    for (int i = 0; i < kCount; ++i) {
      // Along a run, or down the columns. The compiler's order of loads misleads the hardware.
      const int64_t ahead = offset + i * step + (step == kLanes ? kAhead : kCount * step);
      if (kPrefetches && (step != kLanes || i * kLanes * sizeof(T) % 64 == 0)) {
        __builtin_prefetch(x_ + ahead);
        if constexpr (Rule::kTraits.inputs == 2) __builtin_prefetch(g_ + ahead);
      }
      x[i] = cpu::load(x_ + offset + i * step, lanes);
      g[i] = Rule::kTraits.inputs == 2 ? cpu::load(g_ + offset + i * step, lanes) : x[i];
    }
    return Rule::summarize(center, x, g);
  }

  // `factors_of(i)` gives the factors for the vector that starts i elements in.
  template <class Source>
  OPKILN_HOST_DEVICE void map_neighbours(int64_t offset, int64_t count,
                                         const Source& factors_of) const {
    const T* x = x_ + offset;
    const T* g = g_ + offset;
    T* out = out_ + offset;
    const auto map = [&](int64_t i, int lanes) __attribute__((always_inline)) {
      const V result = Rule::apply(factors_of(i), cpu::load(x + i, lanes), cpu::load(g + i, lanes));
      cpu::store(out + i, result, lanes);
    };
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + kLanes <= count; i += kLanes) map(i, kLanes);
    if (i < count) map(i, static_cast<int>(count - i));
  }

  static auto lane_of(const Summary& summary, int lane) {
    typename Rule::template Summary<S> result;
    for (int i = 0; i < Rule::kTraits.summary_size; ++i) {
      S values[kLanes];
      summary.at[i].store(values);
      result.at[i] = values[lane];
    }
    return result;
  }

  const Params& params_;
  Lines lines_;
  const T* x_;
  const T* g_;
  T* out_;
};

// A group is one line. The lanes of its Total hold different elements until the end.
template <class Rule, class Params>
class CpuRuns : CpuForm<Rule, Params> {
  using Base = CpuForm<Rule, Params>;
  using Base::kBatch, Base::kLanes, Base::lines_, Base::params_;
  using typename Base::S, typename Base::V;
  static constexpr int64_t kPiece = 16384;

 public:
  using Total = typename Base::Summary;
  using Factors = typename Base::VectorFactors;

  explicit CpuRuns(const Params& params) : Base(params) {
    if (goes_run_by_run(lines_, params.operands.dtype, Rule::kTraits)) lines_ = lines_.run_by_run();
  }

  int64_t groups() const { return lines_.count(); }
  int64_t pieces() const { return ceil_div(lines_.length(), kPiece); }
  int64_t piece_size() const { return min(lines_.length(), kPiece); }

  static Total empty() { return Rule::template empty<V>(); }
  static Total merge(const Total& a, const Total& b) { return Rule::merge(a, b); }

  __attribute__((flatten)) Total summarize(int64_t line, int64_t piece) const {
    const V center(Rule::center(params_, line));
    Total total = empty();
    bool is_first = true;  // Sparing one merge counts in a short line.
    each_run(line, piece, [&](int64_t offset, int64_t count) {
      const auto take = [&]<int kCount>() {
        for (; count >= kCount * kLanes; count -= kCount * kLanes, offset += kCount * kLanes) {
          const Total more = this->template summary_at<kCount>(offset, kLanes, center, kLanes);
          total = std::exchange(is_first, false) ? more : merge(total, more);
        }
      };
      take.template operator()<kBatch>();
      take.template operator()<4>();
      take.template operator()<2>();
      take.template operator()<1>();
      if (count == 0) return;
      Total rest = this->template summary_at<1>(offset, 0, center, static_cast<int>(count));
      for (int i = 0; i < Rule::kTraits.summary_size; ++i) {
        rest.at[i] = V::set(empty().at[i], rest.at[i], count);
      }
      total = std::exchange(is_first, false) ? rest : merge(total, rest);
    });
    return total;
  }

  __attribute__((flatten)) Factors finish(int64_t line, Total total, bool records) const {
    if constexpr (!Rule::kTraits.summarizes) line %= params_.operands.lines.middle;
    if (records) total = fold<kLanes / 2>(total, std::make_index_sequence<kLanes>());
    const auto summary = Base::lane_of(total, 0);
    if (records) Rule::record(params_, line, summary);
    const auto scalars = Rule::factors(params_, line, summary);
    Factors factors;
    for (int i = 0; i < Rule::kTraits.factor_count; ++i) factors.at[i] = V(scalars.at[i]);
    return factors;
  }

  __attribute__((flatten)) void map(int64_t line, int64_t piece, const Factors& given) const {
    const Factors factors = given;  // which the stores then cannot alias
    each_run(line, piece, [&](int64_t offset, int64_t count) {
      this->map_neighbours(offset, count, [&](int64_t) -> const Factors& { return factors; });
    });
  }

 private:
  // Merges all lanes into the first.
  template <int kDistance, size_t... kLane>
  static Total fold(const Total& total, std::index_sequence<kLane...> lanes) {
    typedef S Native __attribute__((vector_size(sizeof(V))));  // NOLINT(modernize-use-using)
    Total other;
    for (int i = 0; i < Rule::kTraits.summary_size; ++i) {
      Native values;
      total.at[i].store(&values);
      values = Native{values[kLane ^ kDistance]...};
      other.at[i] = V::loadu(&values);
    }
    if constexpr (kDistance == 1) {
      return merge(total, other);
    } else {
      return fold<kDistance / 2>(merge(total, other), lanes);
    }
  }

  template <class Body>
  void each_run(int64_t line, int64_t piece, const Body& body) const {
    int64_t left = min(kPiece, lines_.length() - piece * kPiece);
    int64_t run = piece == 0 ? 0 : piece * kPiece / lines_.inner;
    for (int64_t place = piece * kPiece - run * lines_.inner; left > 0; ++run, place = 0) {
      const int64_t count = min(left, lines_.inner - place);
      body((run * lines_.middle + line) * lines_.inner + place, count);
      left -= count;
    }
  }
};

// A group is neighbouring lines, one in each lane.
template <class Rule, class Params>
class CpuColumns : CpuForm<Rule, Params> {
  using Base = CpuForm<Rule, Params>;
  using Base::kBatch, Base::kLanes, Base::lines_, Base::params_;
  using typename Base::S, typename Base::V;
  static constexpr int64_t kWidth = 256;
  static constexpr int64_t kPieceRows = 128;

 public:
  using Total = std::array<typename Base::Summary, kWidth / kLanes>;
  using Factors = std::array<typename Base::VectorFactors, kWidth / kLanes>;

  explicit CpuColumns(const Params& params)
      : Base(params),
        tiles_(ceil_div(lines_.inner, kWidth)),
        vectors_(ceil_div<int64_t>(min(lines_.inner, kWidth), kLanes)) {}

  int64_t groups() const { return lines_.outer * tiles_; }
  int64_t pieces() const { return ceil_div(lines_.middle, kPieceRows); }
  int64_t piece_size() const { return min(lines_.middle, kPieceRows) * min(lines_.inner, kWidth); }

  Total empty() const {
    Total total;
    for (int i = 0; i < vectors_; ++i) total[i] = Rule::template empty<V>();
    return total;
  }

  Total merge(Total a, const Total& b) const {
    for (int i = 0; i < vectors_; ++i) a[i] = Rule::merge(a[i], b[i]);
    return a;
  }

  __attribute__((flatten)) Total summarize(int64_t group, int64_t piece) const {
    Tile tile = tile_of(group, piece);
    S centers[kWidth] = {};
    for (int i = 0; i < tile.width; ++i) centers[i] = Rule::center(params_, tile.line + i);
    Total total = empty();
    const auto take = [&]<int kCount>() {
      for (; tile.rows >= kCount; tile.rows -= kCount, tile.offset += kCount * lines_.inner) {
        const auto add = [&](int i, int lanes) {
          total[i / kLanes] = Rule::merge(
              total[i / kLanes], this->template summary_at<kCount>(tile.offset + i, lines_.inner,
                                                                   V::loadu(centers + i), lanes));
        };
        int i = 0;
        for (; i + kLanes <= tile.width; i += kLanes) add(i, kLanes);
        if (i < tile.width) add(i, tile.width - i);
      }
    };
    // A derivative's merge is cheap, and its two inputs are read quickest in memory order.
    if constexpr (Rule::kTraits.inputs == 1) take.template operator()<kBatch>();
    take.template operator()<1>();
    return total;
  }

  __attribute__((flatten)) Factors finish(int64_t group, const Total& total, bool records) const {
    const Tile tile = tile_of(group, 0);
    Factors factors;
    for (int first = 0; first < tile.width; first += kLanes) {
      S values[Rule::kTraits.factor_count][kLanes] = {};
      for (int lane = 0; lane < min(kLanes, tile.width - first); ++lane) {
        const auto summary = Base::lane_of(total[first / kLanes], lane);
        if (records) Rule::record(params_, tile.line + first + lane, summary);
        const auto scalars = Rule::factors(params_, tile.line + first + lane, summary);
        for (int i = 0; i < Rule::kTraits.factor_count; ++i) values[i][lane] = scalars.at[i];
      }
      for (int i = 0; i < Rule::kTraits.factor_count; ++i) {
        factors[first / kLanes].at[i] = V::loadu(values[i]);
      }
    }
    return factors;
  }

  __attribute__((flatten)) void map(int64_t group, int64_t piece, const Factors& factors) const {
    const Tile tile = tile_of(group, piece);
    for (int64_t row = 0; row < tile.rows; ++row) {
      this->map_neighbours(
          tile.offset + row * lines_.inner,
          tile.width, [&](int64_t i) -> const auto& { return factors[i / kLanes]; });
    }
  }

 private:
  struct Tile {
    int64_t line;
    int64_t offset;
    int64_t rows;
    int width;
  };

  Tile tile_of(int64_t group, int64_t piece) const {
    const int64_t outer = group / tiles_;
    const int64_t column = group % tiles_ * kWidth;
    const int64_t row = piece * kPieceRows;
    return {.line = outer * lines_.inner + column,
            .offset = (outer * lines_.middle + row) * lines_.inner + column,
            .rows = min(kPieceRows, lines_.middle - row),
            .width = static_cast<int>(min(kWidth, lines_.inner - column))};
  }

  int64_t tiles_;
  int64_t vectors_;  // of a Total that are in use
};

}  // namespace CPU_CAPABILITY
}  // namespace opkiln::kernels::sweep
