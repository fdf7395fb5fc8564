// How the CPU reads blocks (gguf/formats/block.h): a whole k16 at a time, into float vectors. For
// files that are compiled once per tier, which is why the namespace has no name.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <bit>
#include <cstring>

#include "kernels/cpu/types.h"
#include "kernels/gguf/formats/floats.h"
#include "kernels/gguf/formats/levels.h"

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#include <immintrin.h>
#endif

namespace opkiln::kernels::gguf {
namespace {

using Vector = at::vec::Vectorized<float>;
constexpr int kVectorsPerK16 = kK16 / Vector::size();
using K16 = std::array<Vector, kVectorsPerK16>;

// Writes `count` values of a row from column `first` on, in whole k16s.
using Dequantizer = void (*)(const uint8_t* row, int64_t first, int64_t count, float* out);

using Words = uint32_t __attribute__((vector_size(kK16)));
using Bytes = uint8_t __attribute__((vector_size(kK16)));

// Where each of 16 bits lies.
[[maybe_unused]] constexpr Words kByteOfBit{0, 0, 0x01010101, 0x01010101};
[[maybe_unused]] constexpr Words kBitOfByte{0x08040201, 0x80402010, 0x08040201, 0x80402010};

inline Words words_of(Levels levels) { return std::bit_cast<Words>(levels); }

// The 16 signs of a k16 from two sets of 7.
template <class Word>
Word with_parity(Word first, Word second) {
  const Word both = (first & 127) | (second & 127) << 8;
  Word parity = both ^ both >> 4;
  parity ^= parity >> 2;
  return both | ((parity ^ parity >> 1) & 0x0101) << 7;
}

struct K16Reader {
  const uint8_t* start;

  template <class Field>
  Field load(int at) const {
    Field field;
    std::memcpy(&field, start + at, sizeof(field));
    return field;
  }

  K16Reader skip(int bytes) const { return {start + bytes}; }
  uint32_t byte(int at) const { return start[at]; }
  uint32_t word(int at) const { return load<uint32_t>(at); }
  float half(int at) const { return load<c10::Half>(at); }
  Words bytes(int at) const { return load<Words>(at); }
  float signed_byte(int at) const { return load<int8_t>(at); }
  static float real(uint32_t word) { return word; }
  static float signed_real(uint32_t word) { return static_cast<int32_t>(word); }

  uint32_t halfword(int at) const { return load<uint16_t>(at); }
  static float from_half(uint32_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
  static float from_float(uint32_t bits) { return std::bit_cast<float>(bits); }

  template <class Entry>
  Words entries(Entry entry) const {
    if constexpr (sizeof(entry(*this, 0)) == 8) {
      using DoubleWords = uint64_t __attribute__((vector_size(kK16)));
      return Words(DoubleWords{entry(*this, 0), entry(*this, 1)});
    } else {
      return Words{entry(*this, 0), entry(*this, 1), entry(*this, 2), entry(*this, 3)};
    }
  }

  Words bits(int at) const { return spread(halfword(at)); }
  Words signs(int at) const { return Words(-Bytes(bits(at))); }

  template <class Seven>
  Words even_signs(Seven seven) const {
    return Words(-Bytes(spread(with_parity(seven(*this, 0), seven(*this, 1)))));
  }

  static Words spread(uint32_t bits) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    const __m128i copies = _mm_shuffle_epi8(_mm_set1_epi32(bits), __m128i(kByteOfBit));
    return Words(_mm_min_epu8(copies & __m128i(kBitOfByte), _mm_set1_epi8(1)));
#else
    // The product puts a copy of each of a nibble's bits at the bottom of a byte.
    const Words nibbles = (Words{} + bits) >> Words{0, 4, 8, 12} & 15;
    return nibbles * 0x00204081u & 0x01010101u;
#endif
  }

  static Words look_up(Levels levels, Words quants) {
    const auto entries = Bytes(words_of(levels));
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    return Words(_mm_shuffle_epi8(__m128i(entries), __m128i(quants)));
#else
    Bytes found;
    for (int i = 0; i < kK16; ++i) found[i] = entries[Bytes(quants)[i]];
    return Words(found);
#endif
  }
};

// The quants less the format's zero.
template <class Format>
K16 centre(Words quants) {
  const Bytes centred = Bytes(quants) - uint8_t{Format::kZero};
  K16 k16;
#if defined(CPU_CAPABILITY_AVX512)
  k16[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(__m128i(centred)));
#elif defined(CPU_CAPABILITY_AVX2)
  k16[0] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(__m128i(centred)));
  k16[1] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(__m128i(centred), 8)));
#else
  float values[kK16];
  for (int i = 0; i < kK16; ++i) values[i] = static_cast<int8_t>(centred[i]);
  for (int i = 0; i < kVectorsPerK16; ++i) k16[i] = Vector::loadu(values + i * Vector::size());
#endif
  return k16;
}

// The exact values of a k16's quants.
template <class Format>
K16 decode(Words quants, ScaleMin scale_min) {
  K16 k16 = centre<Format>(quants);
  for (Vector& vector : k16) {
    vector = Format::kHasMin
                 ? at::vec::fmadd(vector, Vector(scale_min.scale), Vector(scale_min.min))
                 : vector * Vector(scale_min.scale);
  }
  return k16;
}

template <class Stored>
K16 widen(const Stored* stored) {
  K16 k16;
  for (int i = 0; i < kVectorsPerK16; ++i) {
    if constexpr (sizeof(Stored) == 4) {
      k16[i] = Vector::loadu(stored + i * Vector::size());
    } else {
      at::vec::load_to_float(stored + i * Vector::size(), k16[i]);
    }
  }
  return k16;
}

// F8_E4M3's exponent and mantissa, in the place of a float16's, are 2^-8 of it.
inline K16 widen(const uint8_t* stored) {
  c10::Half halves[kK16];
  for (int i = 0; i < kK16; ++i) {
    const uint16_t magnitude = stored[i] & 127;
    halves[i].x = (stored[i] & 128) << 8 | (magnitude + ((magnitude + 1) & 128)) << 7;
  }
  K16 k16 = widen(halves);
  for (Vector& vector : k16) vector = vector * Vector(256);
  return k16;
}

template <class Format>
struct Element {
  using Type = uint8_t;
};
template <HasDType Format>
struct Element<Format> {
  using Type = cpu::Floats::Type<Format::kDType>;
};

// Calls `body(column, parity, quants, scale_min)` for each group, with the quants of each of its
// k16s. `parity` alternates within a block, and is a constant once inlined.
template <class Format, class Body>
void for_each_group(const uint8_t* blocks, int64_t count, Body body) {
  constexpr int kGroups = Format::kValues / Format::kGroup;
  constexpr int kK16PerGroup = Format::kGroup / kK16;
  for (int64_t first = 0; first < count; first += Format::kValues, blocks += Format::kBytes) {
    // With the scales in memory, loads broadcast them, and the busy vector units need not.
    float scales[kGroups];
    float offsets[kGroups];
    const auto find_factors = [&](int group) {
      const ScaleMin scale_min = Format::scale_min(K16Reader{blocks}, group);
      scales[group] = scale_min.scale;
      offsets[group] = scale_min.min;
    };
    // GCC vectorizes 16 scales and mins well only as a loop, and the others only unrolled.
    if constexpr (kGroups == 16 && Format::kHasMin) {
#pragma GCC unroll 1
      for (int group = 0; group < kGroups; ++group) find_factors(group);
    } else {
#pragma GCC unroll 16
      for (int group = 0; group < kGroups; ++group) find_factors(group);
    }
    if constexpr (kGroups > 1) asm("" : "+m"(scales), "+m"(offsets));
#pragma GCC unroll 16
    for (int group = 0; group < kGroups; ++group) {
      std::array<Words, kK16PerGroup> quants;
      for (int i = 0; i < kK16PerGroup; ++i)
        quants[i] = Format::quants(K16Reader{blocks}, group * kK16PerGroup + i);
      body(first + group * Format::kGroup, group % 2, quants,
           ScaleMin{scales[group], offsets[group]});
    }
  }
}

// Calls `body(column, parity, k16)` for the k16s that cover `count` values. Only an unquantized row
// can end within a k16, which zeros then fill.
template <class Format, class Body>
void for_each_k16(const uint8_t* blocks, int64_t count, Body body) {
  if constexpr (kIsQuantized<Format>) {
    for_each_group<Format>(blocks, count,
                           [&](int64_t column, int parity, const auto& quants, ScaleMin scale_min) {
                             for (size_t i = 0; i < quants.size(); ++i)
                               body(column + i * kK16, quants.size() == 1 ? parity : i,
                                    decode<Format>(quants[i], scale_min));
                           });
  } else {
    using Stored = typename Element<Format>::Type;
    const auto* stored = reinterpret_cast<const Stored*>(blocks);
    int64_t first = 0;
    for (; first + 2 * kK16 <= count; first += 2 * kK16) {
      body(first, 0, widen(stored + first));
      body(first + kK16, 1, widen(stored + first + kK16));
    }
    for (; first < count; first += kK16) {
      Stored rest[kK16] = {};
      std::memcpy(rest, stored + first, min<int64_t>(count - first, kK16) * sizeof(Stored));
      body(first, 0, widen(rest));
    }
  }
}

}  // namespace
}  // namespace opkiln::kernels::gguf
