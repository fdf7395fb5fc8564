// Dequantization and the products, in the vector instructions of one tier.
//
// Up to three rows of x meet the weights while they are still in registers (gemv.h). For more rows,
// stretches of four weight rows are dequantized into the first-level cache and multiplied there.
// Rows that are enough to fill vectors go to gemm.h.

#include "kernels/gguf/cpu/cpu_tier.h"

#include <algorithm>
#include <memory>

#include "kernels/gguf/cpu/reader.h"
#include "kernels/gguf/formats/formats.h"
#include "kernels/gguf/formats/split_q4_k.h"
#include "kernels/math/bits.h"

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#include "kernels/gguf/cpu/gemm.h"
#include "kernels/gguf/cpu/gemv.h"
#endif

namespace opkiln::kernels::gguf {
namespace {

void store(const K16& k16, float* out) {
  for (int i = 0; i < kVectorsPerK16; ++i) k16[i].store(out + i * Vector::size());
}

float sum_of(const Vector& vector) {
  return at::vec::vec_reduce_all<float>([](Vector a, Vector b) { return a + b; }, vector);
}

template <class Format>
__attribute__((flatten)) void dequantize_stretch(const uint8_t* row, int64_t first, int64_t count,
                                                 float* out) {
  for_each_k16<Format>(row + first / Format::kValues * Format::kBytes, count,
                       [out](int64_t column, int, const K16& k16) { store(k16, out + column); });
}

Dequantizer dequantizer_for(int type) {
  Dequantizer dequantizer = nullptr;
  Formats::dispatch(type, [&]<class Format>() { dequantizer = dequantize_stretch<Format>; });
  return dequantizer;
}

// `values` is readable up to the next multiple of two vectors.
template <class T>
__attribute__((flatten)) void narrow(const float* values, int64_t count, T* out) {
  if constexpr (sizeof(T) == 4) {
    std::memcpy(out, values, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; i += 2 * Vector::size()) {
      at::vec::convert_from_float<T>(Vector::loadu(values + i),
                                     Vector::loadu(values + i + Vector::size()))
          .store(out + i, min<int64_t>(count - i, 2 * Vector::size()));
    }
  }
}

// For a multiple of kK16 columns.
template <class Format>
__attribute__((flatten)) float dot(const uint8_t* row, const float* x, int64_t columns) {
  K16 sums[2];
  for (K16& sum : sums) sum.fill(Vector(0));
  for_each_k16<Format>(row, columns, [&](int64_t column, int parity, const K16& k16) {
    for (int i = 0; i < kVectorsPerK16; ++i) {
      sums[parity][i] =
          at::vec::fmadd(k16[i], Vector::loadu(x + column + i * Vector::size()), sums[parity][i]);
    }
  });
  Vector total(0);
  for (int i = 0; i < kVectorsPerK16; ++i) total = total + sums[0][i] + sums[1][i];
  return sum_of(total);
}

// Adds the product without dequantizing the weight, if x has few enough rows for that to be
// quicker.
template <class Format>
bool add_directly(const GemmParams& p, int64_t begin, int64_t end) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (kIsQuantized<Format>) {
    if (p.rows <= 3) add_dots<Format>(p, begin, end);
    return p.rows <= 3;
  }
#endif
  const Weight& weight = p.weight;
  if (p.rows > 1 || weight.columns % kK16 != 0) return false;
  for (int64_t row = begin; row < end; ++row) {
    static_cast<float*>(p.out)[row] += dot<Format>(weight.data + row * weight.row_stride,
                                                   static_cast<const float*>(p.x), weight.columns);
  }
  return true;
}

// Their accumulators take half of the vector registers.
constexpr int kWeightRows = 4;
constexpr int kXRows = Vector::size() == 16 ? 4 : 2;
using Panel = float[kWeightRows][kCpuStretch];

// Adds to the first `x_rows` x `rows` results. The panel is zero from `count` to the end of a
// vector.
__attribute__((flatten)) void add_products(const Panel& panel, const float* x, int64_t x_stride,
                                           int x_rows, int64_t count, float* out,
                                           int64_t out_stride, int rows) {
  Vector sums[kXRows][kWeightRows];
  for (auto& row : sums) std::fill(std::begin(row), std::end(row), Vector(0));
  const auto add = [&](int64_t column, int64_t width) {
    for (int i = 0; i < kXRows; ++i) {
      const Vector values = Vector::loadu(x + min(i, x_rows - 1) * x_stride + column, width);
      for (int j = 0; j < kWeightRows; ++j)
        sums[i][j] = at::vec::fmadd(Vector::loadu(panel[j] + column), values, sums[i][j]);
    }
  };
  int64_t column = 0;
  for (; column + Vector::size() <= count; column += Vector::size()) add(column, Vector::size());
  if (column < count) add(column, count - column);
  float totals[kXRows][kWeightRows];
#pragma GCC unroll 8
  for (int i = 0; i < kXRows * kWeightRows; ++i)
    totals[i / kWeightRows][i % kWeightRows] = sum_of(sums[i / kWeightRows][i % kWeightRows]);
  for (int i = 0; i < x_rows; ++i) {
    for (int j = 0; j < rows; ++j) out[i * out_stride + j] += totals[i][j];
  }
}

void multiply(const GemmParams& params, int64_t begin, int64_t end) {
  const Weight& weight = params.weight;
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if (Gemm::suits(params))
    return std::make_unique<Gemm>(params, dequantizer_for(weight.type))->run(begin, end);
#endif
  const auto* x = static_cast<const float*>(params.x);
  auto* out = static_cast<float*>(params.out);
  for (int64_t i = 0; i < params.rows; ++i)
    std::fill_n(out + i * params.out_stride + begin, end - begin, 0);
  bool is_done = false;
  Formats::dispatch(weight.type,
                    [&]<class Format>() { is_done = add_directly<Format>(params, begin, end); });
  if (is_done) return;

  const auto dequantize = dequantizer_for(weight.type);
  alignas(64) Panel panel = {};
  // Rows that are read in turn defeat the processor's own prefetching.
  const auto prefetch = [&, &layout = layout_of(weight.type)](int64_t row, int64_t first,
                                                              int64_t count) {
    const int64_t stop = (first + count) / layout.block_values * layout.block_bytes;
    for (int64_t at = first / layout.block_values * layout.block_bytes; at < stop; at += 64)
      __builtin_prefetch(weight.data + row * weight.row_stride + at, 0, 2);
  };
  for (int64_t row = begin; row < end; row += kWeightRows) {
    const int rows = min<int64_t>(kWeightRows, end - row);
    for (int64_t first = 0; first < weight.columns; first += kCpuStretch) {
      const int64_t count = min(kCpuStretch, weight.columns - first);
      for (int j = 0; j < rows; ++j) {
        dequantize(weight.data + (row + j) * weight.row_stride, first, count, panel[j]);
        if (row + j + kWeightRows < end) prefetch(row + j + kWeightRows, first, count);
      }
      for (int64_t i = 0; i < params.rows; i += kXRows) {
        add_products(panel, x + i * params.x_stride + first, params.x_stride,
                     min<int64_t>(kXRows, params.rows - i), count,
                     out + i * params.out_stride + row, params.out_stride, rows);
      }
    }
  }
}

}  // namespace

template <>
void run_range<cpu::Tier::OPKILN_TIER>(const DequantizeParams& params, int64_t begin, int64_t end) {
  const Weight& weight = params.weight;
  const auto dequantize = dequantizer_for(weight.type);
  const int64_t stretches = ceil_div(weight.columns, kCpuStretch);
  cpu::Floats::dispatch(params.dtype, [&]<class T>() {
    alignas(64) float values[kCpuStretch] = {};
    for (int64_t item = begin; item < end; ++item) {
      const int64_t source = params.source_of(item / stretches);
      const int64_t first = item % stretches * kCpuStretch;
      const int64_t count = min(kCpuStretch, weight.columns - first);
      T* out = static_cast<T*>(params.out) + item / stretches * weight.columns + first;
      if (source < 0) {
        std::fill_n(values, count, math::kNan);
      } else if (sizeof(T) == 4 && count % kK16 == 0) {
        dequantize(weight.data + source * weight.row_stride, first, count,
                   reinterpret_cast<float*>(out));
        continue;
      } else {
        dequantize(weight.data + source * weight.row_stride, first, count, values);
      }
      narrow(values, count, out);
    }
  });
}

template <>
void run_range<cpu::Tier::OPKILN_TIER>(const SplitDequantizeParams& params, int64_t begin,
                                       int64_t end) {
  using Format = SplitQ4_K;
  const int64_t row_blocks = ceil_div<int64_t>(params.columns, Format::kValues);
  for (int64_t block = begin; block < end; ++block) {
    const auto scale_min = Format::scale_min(static_cast<const c10::Half*>(params.scales)[block],
                                             static_cast<const c10::Half*>(params.mins)[block]);
    float values[Format::kValues];
    for (int k16 = 0; k16 < Format::kValues / kK16; ++k16) {
      store(decode<Format>(Format::quants(K16Reader{params.packed + block * Format::kBytes}, k16),
                           scale_min),
            values + k16 * kK16);
    }
    const int64_t first = block % row_blocks * Format::kValues;
    narrow(values, min<int64_t>(Format::kValues, params.columns - first),
           static_cast<c10::Half*>(params.out) + block / row_blocks * params.columns + first);
  }
}

template <>
void run_range<cpu::Tier::OPKILN_TIER>(const GemmParams& params, int64_t begin, int64_t end) {
  const auto* bias = static_cast<const float*>(params.bias);
  auto* out = static_cast<float*>(params.out);
  multiply(params, begin, end);
  for (int64_t i = 0; i < params.rows; ++i, out += params.out_stride) {
    for (int64_t row = begin; row < end && params.scale != nullptr; ++row)
      out[row] *= params.scale[row];
    for (int64_t row = begin; row < end && bias != nullptr; ++row)
      out[row] += bias[i * params.bias_stride + row];
  }
}

}  // namespace opkiln::kernels::gguf
