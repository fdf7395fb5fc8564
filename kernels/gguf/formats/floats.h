// The unquantized formats.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct Unquantized {
  static constexpr int kValues = 1;
  static constexpr int kGroup = 32;  // The GEMV takes them as groups with a scale of 1.
  static constexpr bool kHasMin = false;
};

struct F32 : Unquantized {
  static constexpr const char* kName = "F32";
  static constexpr int kId = 0, kBytes = 4;
  static constexpr DType kDType = DType::kFloat32;
};

struct F16 : Unquantized {
  static constexpr const char* kName = "F16";
  static constexpr int kId = 1, kBytes = 2;
  static constexpr DType kDType = DType::kFloat16;
};

struct BF16 : Unquantized {
  static constexpr const char* kName = "BF16";
  static constexpr int kId = 30, kBytes = 2;
  static constexpr DType kDType = DType::kBFloat16;
};

// A sign, four bits of exponent less 7, and three of mantissa. With all seven set it is NaN.
struct F8_E4M3 : Unquantized {
  static constexpr const char* kName = "F8_E4M3";
  static constexpr int kId = 43, kBytes = 1;
};

template <class Format>
concept HasDType = requires {
  Format::kDType;
};

}  // namespace opkiln::kernels::gguf
