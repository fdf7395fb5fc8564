// The GEMM of a weight with many rows of x, in AVX2 or AVX-512. Each lane of a vector belongs to
// another row of x, so x and the results are transposed on their way. The weight is not: a panel
// of its rows is dequantized into the first-level cache, and each value is broadcast from there.
// For files that are compiled once per tier.
#pragma once

#include "kernels/gguf/cpu/cpu_tier.h"
#include "kernels/gguf/cpu/reader.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kLanes = Vector::size();

// A block of at most kLanes x kLanes. Each row that it writes has `written` values, and zeros past
// the first `rows`.
__attribute__((always_inline)) inline void transpose(const float* from, int64_t from_stride,
                                                     int rows, int columns, float* to,
                                                     int64_t to_stride, int written) {
  at::vec::VectorizedN<float, kLanes> square;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    square[i] = i < rows ? Vector::loadu(from + i * from_stride, columns) : Vector(0);
  at::vec::transpose_block(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < columns) square[i].store(to + i * to_stride, written);
  }
}

// Too large for the stack.
class Gemm {
 public:
  Gemm(const GemmParams& params, Dequantizer dequantize) : p_(params), dequantize_(dequantize) {}

  // Otherwise too many lanes are idle, or transposing x does not pay.
  static bool suits(const GemmParams& p) {
    return p.rows > (kLanes == 16 ? 40 : 10) && p.weight.rows >= 64;
  }

  // Writes the results of weight rows [begin, end).
  void run(int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlockRows) {
      const int rows = min<int64_t>(kBlockRows, end - first);
      for (int64_t column = 0; column < p_.weight.columns; column += kDepth)
        add_stretch(first, rows, column);
      store(first, rows);
    }
  }

 private:
  // The accumulators of a tile of x and a panel take three quarters of the vector registers.
  static constexpr int kTileRows = 2 * kLanes;
  static constexpr int kPanelRows = kLanes == 16 ? 12 : 6;
  static constexpr int kDepth = 256;  // a multiple of every format's block
  static constexpr int kTerms = 128;  // in one sum; 256 can have twice the error of BLAS
  // x is transposed again for each block of the weight, whose sums stay in the second-level cache.
  static constexpr int kBlockRows = 384;
  static_assert(kBlockRows % kPanelRows == 0 && kCpuXRows % kTileRows == 0);

  using Tile = float[kDepth][kTileRows];
  using Sums = float[kCpuXRows];

  void add_stretch(int64_t first, int rows, int64_t column) {
    const Weight& weight = p_.weight;
    const int depth = min<int64_t>(kDepth, weight.columns - column);
    load_x(column, depth);
    for (int row = 0; row < rows; row += kPanelRows) {
      for (int i = 0; i < kPanelRows; ++i) {
        // The last panel repeats the last row.
        const int64_t source = first + min(row + i, rows - 1);
        dequantize_(weight.data + source * weight.row_stride, column, depth, panel_[i]);
      }
      for (int x_row = 0; x_row < p_.rows; x_row += kTileRows) {
        const auto add = p_.rows - x_row > kLanes ? &Gemm::add_products<2> : &Gemm::add_products<1>;
        for (int k = 0; k < depth; k += kTerms)
          (this->*add)(row, x_row, k, min(k + kTerms, depth), /*is_first=*/column + k == 0);
      }
    }
  }

  __attribute__((flatten)) void load_x(int64_t column, int depth) {
    for (int row = 0; row < p_.rows; row += kLanes) {
      const float* x = static_cast<const float*>(p_.x) + row * p_.x_stride + column;
      for (int k = 0; k < depth; k += kLanes) {
        float* to = &tiles_[row / kTileRows][k][row % kTileRows];
        const int rows = min<int64_t>(kLanes, p_.rows - row);
        if (rows == kLanes && depth - k >= kLanes) {  // Constant sizes need no masks.
          transpose(x + k, p_.x_stride, kLanes, kLanes, to, kTileRows, kLanes);
        } else {
          transpose(x + k, p_.x_stride, rows, min(kLanes, depth - k), to, kTileRows, kLanes);
        }
      }
    }
  }

  template <int kVectors>
  __attribute__((flatten)) void add_products(int row, int x_row, int begin, int end,
                                             bool is_first) {
    const Tile& tile = tiles_[x_row / kTileRows];
    Vector acc[kPanelRows * kVectors];
#pragma GCC unroll 32
    for (Vector& sum : acc) sum = Vector(0);
#pragma GCC unroll 2
    for (int k = begin; k < end; ++k) {
#pragma GCC unroll 32
      for (int j = 0; j < kPanelRows * kVectors; ++j) {
        acc[j] = at::vec::fmadd(Vector(panel_[j / kVectors][k]),
                                Vector::loadu(tile[k] + j % kVectors * kLanes), acc[j]);
      }
    }
#pragma GCC unroll 32
    for (int j = 0; j < kPanelRows * kVectors; ++j) {
      float* sums = sums_[row + j / kVectors] + x_row + j % kVectors * kLanes;
      (is_first ? acc[j] : acc[j] + Vector::loadu(sums)).store(sums);
    }
  }

  __attribute__((flatten)) void store(int64_t first, int rows) {
    for (int x_row = 0; x_row < p_.rows; x_row += kLanes) {
      float* out = static_cast<float*>(p_.out) + x_row * p_.out_stride + first;
      for (int row = 0; row < rows; row += kLanes) {
        const int count = min(kLanes, rows - row);
        transpose(sums_[row] + x_row, kCpuXRows, count, min<int64_t>(kLanes, p_.rows - x_row),
                  out + row, p_.out_stride, count);
      }
    }
  }

  alignas(64) Tile tiles_[kCpuXRows / kTileRows];
  alignas(64) float panel_[kPanelRows][kDepth];
  alignas(64) Sums sums_[kBlockRows];
  const GemmParams& p_;
  Dequantizer dequantize_;
};

}  // namespace
}  // namespace opkiln::kernels::gguf
