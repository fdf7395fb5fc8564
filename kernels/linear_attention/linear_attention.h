// Entry points of the gated delta net's kernels.
#pragma once

#include <cmath>

#include "kernels/core/dtype.h"
#include "kernels/linear_attention/batch.h"

namespace opkiln::kernels::linear_attention {

inline constexpr int kMinConvWidth = 2;
inline constexpr int kMaxConvWidth = 4;

// A depthwise causal convolution. A slot of the state has the last width - 1 inputs.
struct ConvParams {
  DType dtype;
  Batch batch;
  int channels;
  int width;
  const void* x;
  int64_t x_stride;     // between tokens, in elements
  const float* weight;  // dense [channels, width], at a multiple of 16
  const float* bias;    // or null
  bool has_silu;
  float* state;
  int64_t slot_stride;  // in elements
  int64_t row_stride;
  void* out;  // dense, at a multiple of 16

  OPKILN_HOST_DEVICE float* state_row(int slot, int row) const {
    return state + slot * slot_stride + row * row_stride;
  }
};

void run_cpu(const ConvParams& params);
void run_cuda(const ConvParams& params, Stream stream);

// Both head sizes are multiples of 8 up to this.
inline constexpr int kMaxHeadDim = 256;

// [tokens, heads], in float32 or in the call's dtype.
struct Scalars {
  const void* data;
  int64_t token_stride;  // in elements
  int64_t head_stride;
  bool is_float32;

  template <class T>
  OPKILN_HOST_DEVICE float at(int token, int head) const {
    const int64_t index = token * token_stride + head * head_stride;
    // With no branch, so that a GPU starts several such loads at once.
    const float wide = is_float32 ? static_cast<const float*>(data)[index] : 0;
    const T narrow = is_float32 ? T{} : static_cast<const T*>(data)[index];
    return wide + static_cast<float>(narrow);
  }
};

struct Gates {
  float log_decay;
  float beta;

  // An error in a weak decay adds up over all the tokens that it keeps.
  OPKILN_HOST_DEVICE float decay() const {
    return log_decay > -0.5F ? 1 + expm1f(log_decay) : expf(log_decay);
  }
};

// For each token and value head, on a state S of [value_dim, key_dim]:
//
//   S = exp(g) S      S += beta (v - S k) k^T      out = scale S q
struct DeltaParams {
  DType dtype;
  Batch batch;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  bool is_tiled;  // whether the value heads go round the key heads, rather than lie in groups
  Vectors q;      // these are aligned
  Vectors k;
  Vectors v;
  Scalars g;
  Scalars beta;
  const float* a;  // If not null, g and beta are logits.
  const float* dt_bias;
  bool normalizes;  // q and k, to length 1
  float scale;
  const float* norm_weight;  // If not null, out goes through an RMS norm and is gated by silu(z).
  Vectors z;
  float epsilon;
  float* state;  // Each head's matrix is dense, at a multiple of 16.
  int64_t slot_stride;
  int64_t head_stride;
  void* out;  // dense, at a multiple of 16
  void* workspace = nullptr;

  OPKILN_HOST_DEVICE int group() const { return value_heads / key_heads; }
  OPKILN_HOST_DEVICE int key_head_of(int head) const {
    return is_tiled ? head % key_heads : head / group();
  }
  OPKILN_HOST_DEVICE int value_head_of(int key_head, int member) const {
    return is_tiled ? member * key_heads + key_head : key_head * group() + member;
  }
  OPKILN_HOST_DEVICE float* state_of(int slot, int head) const {
    return state + slot * slot_stride + head * head_stride;
  }
  template <class T>
  OPKILN_HOST_DEVICE T* out_of(int token, int head) const {
    return static_cast<T*>(out) + (int64_t{token} * value_heads + head) * value_dim;
  }

  template <class T>
  OPKILN_HOST_DEVICE Gates gates_of(int token, int head) const {
    const float rate = a == nullptr ? 0 : a[head];
    const float bias = a == nullptr ? 0 : dt_bias[head];
    const Gates given{g.at<T>(token, head), beta.at<T>(token, head)};
    if (a == nullptr) return given;
    const float dt = given.log_decay + bias;
    return {rate * (max(dt, 0.0F) + log1pf(expf(-fabsf(dt)))), 1 / (1 + expf(-given.beta))};
  }
};

void run_cpu(const DeltaParams& params);
int64_t cuda_workspace_bytes(const DeltaParams& params);
void run_cuda(const DeltaParams& params, Stream stream);

}  // namespace opkiln::kernels::linear_attention
