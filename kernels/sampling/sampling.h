// Entry points of the sampling kernels.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::sampling {

// A token's index shares 64 bits with its score, and index arithmetic is 32-bit.
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 30;

// One setting for each row. Null data means "not given"; stride 0 shares one value.
struct RowFloats {
  const float* data = nullptr;
  int64_t stride = 0;

  OPKILN_SHARED float at(int64_t row, float absent) const {
    return data != nullptr ? data[row * stride] : absent;
  }
};

struct RowIntegers {
  const void* data = nullptr;
  int64_t stride = 0;
  bool is_64_bit = true;

  OPKILN_SHARED int64_t at(int64_t row) const {
    if (data == nullptr) return 0;
    return is_64_bit ? static_cast<const int64_t*>(data)[row * stride]
                     : static_cast<const int32_t*>(data)[row * stride];
  }
};

struct Params {
  const void* scores = nullptr;  // [batch, vocabulary]; the elements of a row are adjacent
  DType dtype = DType::kFloat32;
  int64_t batch = 0;
  int32_t vocabulary = 0;
  int64_t row_stride = 0;
  bool from_probs = false;

  RowFloats temperature;
  RowIntegers top_k;
  RowFloats top_p;
  RowFloats min_p;

  // To draw tokens, give these. Top-p is quicker without log-probabilities, and draws the same.
  RowIntegers seed;
  RowIntegers offset;
  int64_t* tokens = nullptr;
  float* logprobs = nullptr;

  // To filter logits, give this: dense [batch, vocabulary].
  float* filtered = nullptr;

  void* workspace = nullptr;  // for CUDA
};

void run_cpu(const Params& params);
int64_t cuda_workspace_bytes(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::sampling
