// The unquantized formats.
#pragma once

#include "kernels/gguf/formats/block.h"

namespace opkiln::kernels::gguf {

struct F32 {
  static constexpr const char* kName = "F32";
  static constexpr int kId = 0, kValues = 1, kBytes = 4;
  static constexpr DType kDType = DType::kFloat32;
};

struct F16 {
  static constexpr const char* kName = "F16";
  static constexpr int kId = 1, kValues = 1, kBytes = 2;
  static constexpr DType kDType = DType::kFloat16;
};

struct BF16 {
  static constexpr const char* kName = "BF16";
  static constexpr int kId = 30, kValues = 1, kBytes = 2;
  static constexpr DType kDType = DType::kBFloat16;
};

}  // namespace opkiln::kernels::gguf
