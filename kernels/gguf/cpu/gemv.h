// The GEMV of a quantized weight with each row of x in turn, in AVX2 or AVX-512. A group's
// quants are multiplied by x as they are. Its scale then applies to their sum, and its min to
// the sum of x. A vector holds the same k16 of several weight rows: unpacking one row at a time
// takes up to twice as long, mostly for its scales. For files that are compiled once per tier.
#pragma once

#include <vector>

#include "kernels/gguf/cpu/rows_reader.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {
namespace {

// Of a group's values of x, every fourth one, from each of the first four.
struct GroupSum {
  float values[4];
};

// Four partial sums for each row.
template <class Format>
__attribute__((flatten)) Vector dot_rows(RowsReader rows, const float* x, const GroupSum* x_sums,
                                         int64_t blocks) {
  constexpr int kGroups = Format::kValues / Format::kGroup;
  const auto repeated = [](const float* four) -> Vector {
    return RowFloats(Rowwise::repeat(Words(_mm_loadu_ps(four))));
  };
  // The processor's own prefetching stops at each page, which is only a row or two.
  auto ahead = reinterpret_cast<uintptr_t>(rows.start) + kRowsAtOnce * rows.stride;
  Vector total(0);
  for (; blocks > 0; --blocks, rows = rows.skip(Format::kBytes)) {
    for (int i = 0; i < kRowsAtOnce * Format::kBytes; i += 64)
      __builtin_prefetch(reinterpret_cast<void*>(ahead + i));  // NOLINT(performance-no-int-to-ptr)
    ahead += kRowsAtOnce * Format::kBytes;
#pragma GCC unroll 16
    for (int group = 0; group < kGroups; ++group) {
      const Vector x_sum = repeated(x_sums++->values);
      Vector sums[2] = {x_sum};  // One accumulator would wait for its own additions.
#pragma GCC unroll 8
      for (unsigned i = 0; i < Format::kGroup / 4; ++i, x += 4) {
        const RowWords k16 = Format::quants(rows, group * Format::kGroup / kK16 + i / 4);
        const Vector quants = RowsReader::four_of(k16, i % 4);
        sums[i % 2] = i == 1 || (Format::kHasMin && i == 0)
                          ? quants * repeated(x)
                          : at::vec::fmadd(quants, repeated(x), sums[i % 2]);
      }
      const Vector sum = sums[0] + sums[1];
      const auto scale_min = Format::scale_min(rows, group);
      const Vector scale = scale_min.scale;
      total = Format::kHasMin ? total + at::vec::fmadd(sum, scale, Vector(scale_min.min) * x_sum)
                              : at::vec::fmadd(sum, scale, total);
    }
  }
  return total;
}

// Adds to the results of weight rows [begin, end).
template <class Format>
void add_dots(const GemmParams& p, int64_t begin, int64_t end) {
  const Weight& weight = p.weight;
  const auto* x = static_cast<const float*>(p.x);
  // Without a min, a group's sum starts from the share of the format's zero.
  constexpr float kFactor = Format::kHasMin ? 1 : -Format::kZero;
  static_assert(!Format::kHasMin || Format::kZero == 0);
  const int64_t groups = weight.columns / Format::kGroup;
  std::vector<GroupSum> x_sums(p.rows * groups);
  for (int64_t group = 0; group < p.rows * groups; ++group) {
    const float* values = x + group / groups * p.x_stride + group % groups * Format::kGroup;
    for (int i = 0; i < Format::kGroup; ++i) x_sums[group].values[i % 4] += kFactor * values[i];
  }

  for (int64_t row = begin; row < end;) {
    const int count = end - row >= kRowsAtOnce ? kRowsAtOnce : 1;
    const RowsReader rows{weight.data + row * weight.row_stride, count > 1 ? weight.row_stride : 0};
    for (int64_t x_row = 0; x_row < p.rows; ++x_row) {
      const RowFloats sums = dot_rows<Format>(rows, x + x_row * p.x_stride, &x_sums[x_row * groups],
                                              weight.columns / Format::kValues);
      float* out = static_cast<float*>(p.out) + x_row * p.out_stride + row;
      for (int i = 0; i < count; ++i)
        out[i] += (sums[4 * i] + sums[4 * i + 1]) + (sums[4 * i + 2] + sums[4 * i + 3]);
    }
    row += count;
  }
}

}  // namespace
}  // namespace opkiln::kernels::gguf
