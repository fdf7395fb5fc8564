// Entry points of the sampling kernels.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"
#include "kernels/math/philox.h"

namespace opkiln::kernels::sampling {

// A token's index shares 64 bits with its score, and index arithmetic is 32-bit.
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 30;

// One setting for each row. Null data means "not given"; stride 0 shares one value.
struct RowFloats {
  const float* data = nullptr;
  int64_t stride = 0;

  OPKILN_HOST_DEVICE float value_or(int64_t row, float absent) const {
    return data != nullptr ? data[row * stride] : absent;
  }
};

inline constexpr int64_t kSeedCount = int64_t{1} << 62;

// The state of torch's CUDA generator. In a CUDA graph, part of it is read at each replay.
struct GeneratorState {
  // Past this, torch would give several rows to each of its threads.
  static constexpr int64_t kMaxRows = 1024;
  static constexpr uint64_t kWordsUsed = 4;

  uint64_t key = 0;
  uint64_t words = 0;  // used up before this call
  Indices replay_key;
  Indices replay_words;

  // The same seed as randint(kSeedCount) would draw for the row.
  OPKILN_HOST_DEVICE uint64_t seed_of(int64_t row) const {
    const uint64_t bits = math::philox(key + replay_key.value_or(0, 0),
                                       {(words + replay_words.value_or(0, 0)) / kWordsUsed,
                                        static_cast<uint64_t>(row)})
                              .low;
    return (bits << 32 | bits >> 32) % kSeedCount;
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
  Indices top_k;
  RowFloats top_p;
  RowFloats min_p;

  // To draw tokens, give these. Top-p is quicker without log-probabilities, and draws the same.
  Indices seed;
  GeneratorState generator;  // on CUDA, in place of seeds
  Indices offset;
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
