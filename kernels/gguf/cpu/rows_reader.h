// How AVX2 and AVX-512 read blocks (gguf/formats/block.h) of several rows at once. Each 16 bytes of
// a vector belong to another row, so one instruction unpacks a k16 or a scale of them all. For
// files that are compiled once per tier.
#pragma once

#include <immintrin.h>

#include "kernels/gguf/cpu/reader.h"

namespace opkiln::kernels::gguf {
namespace {

constexpr int kRowsAtOnce = Vector::size() / 4;

using RowWords = uint32_t __attribute__((vector_size(16 * kRowsAtOnce)));
using RowBytes = uint8_t __attribute__((vector_size(16 * kRowsAtOnce)));
using RowInts = int32_t __attribute__((vector_size(16 * kRowsAtOnce)));
using RowFloats = float __attribute__((vector_size(16 * kRowsAtOnce)));

// Each function does the same for every row. `load(row)` gives that row's part, and `pick` takes
// the bytes that `places` names, or zero where it has 0x80.
struct Rowwise {
#if defined(CPU_CAPABILITY_AVX512)
  static RowWords repeat(Words four) { return RowWords(_mm512_broadcast_i32x4(__m128i(four))); }

  template <class Load>
  static RowWords join(Load load) {
    __m512i all = _mm512_castsi128_si512(__m128i(load(0)));
    all = _mm512_inserti32x4(all, __m128i(load(1)), 1);
    all = _mm512_inserti32x4(all, __m128i(load(2)), 2);
    return RowWords(_mm512_inserti32x4(all, __m128i(load(3)), 3));
  }

  template <class Load>
  static RowWords join_words(Load load) {
    __m512i all = _mm512_set1_epi32(load(0));
    for (int row = 1; row < 4; ++row) all = _mm512_mask_set1_epi32(all, 15 << 4 * row, load(row));
    return RowWords(all);
  }

  static RowWords pick(RowWords bytes, RowWords places) {
    return RowWords(_mm512_shuffle_epi8(__m512i(bytes), __m512i(places)));
  }
  static RowWords at_most_one(RowWords bytes) {
    return RowWords(_mm512_min_epu8(__m512i(bytes), _mm512_set1_epi8(1)));
  }
  static RowFloats from_halves(RowWords words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words)));
  }
#else
  static RowWords repeat(Words four) {
    return RowWords(_mm256_broadcastsi128_si256(__m128i(four)));
  }

  template <class Load>
  static RowWords join(Load load) {
    return RowWords(_mm256_set_m128i(__m128i(load(1)), __m128i(load(0))));
  }

  template <class Load>
  static RowWords join_words(Load load) {
    return RowWords(
        _mm256_blend_epi32(_mm256_set1_epi32(load(0)), _mm256_set1_epi32(load(1)), 0xf0));
  }

  static RowWords pick(RowWords bytes, RowWords places) {
    return RowWords(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places)));
  }
  static RowWords at_most_one(RowWords bytes) {
    return RowWords(_mm256_min_epu8(__m256i(bytes), _mm256_set1_epi8(1)));
  }
  static RowFloats from_halves(RowWords words) {
    const auto pairs = __m256i(pick(words, RowWords{} + 0x01000100u));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(pairs, 8)));
  }
#endif
};

// A single field fills all four words of its row.
struct RowsReader {
  const uint8_t* start;
  int64_t stride;

  RowsReader skip(int bytes) const { return {start + bytes, stride}; }

  RowWords word(int at) const {
    return Rowwise::join_words([&](int i) { return row(i).load<int>(at); });
  }

  // Neighbouring bytes share their loads. In every format their whole word belongs to the block.
  RowWords byte(int at) const {
    return Rowwise::pick(word(at & ~3), RowWords{} + (kOneByte + at % 4));
  }
  RowFloats signed_byte(int at) const {
    return real(RowWords(RowInts(word(at & ~3) << (24 - at % 4 * 8)) >> 24));
  }

  // A block may end with 16 bits, so nothing after them is read unless they come first.
  RowWords halfword(int at) const { return at == 0 ? word(0) & 0xffff : word(at - 2) >> 16; }
  RowFloats half(int at) const { return from_half(at == 0 ? word(0) : halfword(at)); }
  static RowFloats from_half(RowWords bits) { return Rowwise::from_halves(bits); }
  static RowFloats from_float(RowWords bits) { return RowFloats(bits); }

  template <class Entry>
  RowWords entries(Entry entry) const {
    return Rowwise::join([&](int i) { return row(i).entries(entry); });
  }

  RowWords bytes(int at) const {
    return Rowwise::join([&](int i) { return row(i).bytes(at); });
  }

  RowWords bits(int at) const {
    return Rowwise::at_most_one(isolated(at % 4 == 0 ? halfword(at) : word(at)));
  }
  RowWords signs(int at) const { return masks(word(at)); }

  template <class Seven>
  RowWords even_signs(Seven seven) const {
    return masks(with_parity(seven(*this, 0), seven(*this, 1)));
  }

  static RowWords look_up(Levels levels, RowWords quants) {
    return Rowwise::pick(Rowwise::repeat(words_of(levels)), quants);
  }

  static RowFloats real(RowWords words) {
    return __builtin_convertvector(RowInts(words), RowFloats);
  }
  static RowFloats signed_real(RowWords words) { return real(words); }

  // Quants [4 * quarter, 4 * quarter + 4) of each row's k16.
  static RowFloats four_of(RowWords quants, unsigned quarter) {
    const Words places = Words{0, 1, 2, 3} + (kOneByte + 4 * quarter);
    return real(Rowwise::pick(quants, Rowwise::repeat(places)));
  }

 private:
  static constexpr uint32_t kOneByte = 0x80808000;  // as places: a word of byte 0 alone

  // Each of the low 16 bits in a byte of its own, at the place that it had.
  static RowWords isolated(RowWords bits) {
    return Rowwise::pick(bits, Rowwise::repeat(kByteOfBit)) & Rowwise::repeat(kBitOfByte);
  }
  static RowWords masks(RowWords bits) { return RowWords(RowBytes(isolated(bits)) != 0); }

  K16Reader row(int index) const { return {start + index * stride}; }
};

}  // namespace
}  // namespace opkiln::kernels::gguf
