// What a GGUF block format provides, and what follows from that.
//
// A quantized value is scale * (quant - kZero) + min, so `min` has the opposite sign to that of
// ggml's K-quants. A format states kId and kName as ggml does, kValues and kBytes of a block,
// kQuantBits, kZero, kHasMin, and kGroup, the number of values that share a scale and a min. A k16
// is 16 neighbouring values, the K of one mma. Two functions serve CPU and CUDA kernels alike:
//
//   quants(block, k16)       the unsigned quants of a k16, one to a byte
//   scale_min(block, group)  the scale and min of a group
//
// `block` is the caller's reader. A CPU reader takes a whole k16 into a vector of 32-bit words, and
// a CUDA thread's takes four of its values into one word, so the same masks and shifts serve both:
//
//   bytes(at)                      the reader's share of the 16 bytes that start at `at`
//   entries(entry)                 its share of the 4 words or 2 double words `entry(row, i)`
//   bits(at)                       its share of the 16 bits there, each as the lowest bit of a byte
//   byte(at), halfword(at), word(at)   single fields of 8, 16 and 32 bits
//   half(at), signed_byte(at)          single fields, as floats
//   real(word), signed_real(word)      an integer as a float
//   from_half(word), from_float(word)  the float16 or float32 that has these bits
//
// levels.h and codebook.h add functions for the formats whose bits pick values from a table.
//
// A reader of several rows at once has vectors for single fields too, so they are declared `auto`.
//
// A format may also have two_scale_mins(block, pair, two), if unpacking two neighbouring groups
// together saves a CUDA thread instructions. Only gguf/cuda/reader.cuh has what it reads with.
//
// In every format the product with the scale is exact in float32. Only the addition rounds, so a
// fused multiply-add gives the same bits as separate steps.
#pragma once

#include <cstdint>
#include <numeric>
#include <utility>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::gguf {

inline constexpr int kK16 = 16;

template <class Real>
struct ScaleMinOf {
  Real scale;
  Real min = {};
};

using ScaleMin = ScaleMinOf<float>;
// What `scale_min` gives a reader.
template <class Block>
using ScaleMinFor = ScaleMinOf<decltype(std::declval<Block>().half(0))>;

// The same `kBits` bits of every byte, from bit `first` on.
template <int kBits, class Word>
OPKILN_HOST_DEVICE Word field(Word bytes, int first) {
  return (bytes >> first) & (((1u << kBits) - 1) * 0x01010101u);
}

// Unquantized formats have blocks of one value, and no quants or scales.
template <class Format>
inline constexpr bool kIsQuantized = Format::kValues > 1;

// Whether a format says that its values are a magnitude and a sign, or are picked from 16 levels.
template <class Format>
concept HasSigns = Format::kHasSigns;
template <class Format>
concept HasLevels = Format::kHasLevels;

// Of every block, in an array that starts at a multiple of 16.
template <class Format>
inline constexpr int kAlignment = std::gcd(Format::kBytes, 16);

// These two count k16s and groups over consecutive blocks. `skip(n)` is a reader n bytes further
// on.
template <class Format, class Reader>
OPKILN_HOST_DEVICE auto quants_in(Reader blocks, unsigned k16) {
  constexpr unsigned kK16Count = Format::kValues / kK16;
  return Format::quants(blocks.skip(k16 / kK16Count * Format::kBytes), k16 % kK16Count);
}

template <class Format, class Reader>
OPKILN_HOST_DEVICE ScaleMin scale_min_in(Reader blocks, unsigned group) {
  constexpr unsigned kGroups = Format::kValues / Format::kGroup;
  return Format::scale_min(blocks.skip(group / kGroups * Format::kBytes), group % kGroups);
}

}  // namespace opkiln::kernels::gguf
