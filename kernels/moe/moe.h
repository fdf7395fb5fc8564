// Entry points of the kernels that route tokens to experts, and that move their rows.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"
#include "kernels/moe/groups.h"
#include "kernels/norm/rms_norm.h"

namespace opkiln::kernels::moe {

// On CUDA: the RMS norm of 16-bit x, and the router's float32 logits for it. All arrays are dense
// and start at multiples of 16, and `width` is a multiple of 32.
struct RouterParams {
  DType dtype;
  const void* x;
  int tokens;
  int width;
  int experts;
  norm::NormWeight norm;
  norm::NormWeight router_norm;
  float epsilon;
  const float* router;
  const float* bias;         // or null
  const float* shared_gate;  // one more row of the router, or null
  void* normed;
  float* logits;
  float* shared_logits;
};

void run_cuda(const RouterParams& params, Stream stream);

// All arrays are dense, and no size is zero.
struct RouteParams {
  DType dtype;  // of logits and weights: float32 or float64
  const void* logits;
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  bool renormalize;
  void* weights;
  int64_t* ids;
  // If given on CUDA, for one token that routes_in_registers: its experts differ, so each pair is a
  // group, and they need no sort.
  Groups groups{};
};

void run_cpu(const RouteParams& params);
void run_cuda(const RouteParams& params, Stream stream);

// Whether a warp can route a token from registers, as other kernels may do for themselves.
OPKILN_HOST_DEVICE bool routes_in_registers(int64_t experts, int64_t top_k) {
  return experts <= 256 && top_k < 32;
}

// Fills `groups` by a stable sort.
struct GroupParams {
  Indices ids;
  int pairs;
  int experts;
  Groups groups;
};

void run_cuda(const GroupParams& params, Stream stream);

// The rest moves dense rows of `width` values, between the order of pairs and that of places.

// sorted[place] = x[pair / pairs_per_row], for 16-bit rows of whole aligned packs.
struct GatherParams {
  const void* x;
  int pairs;
  int pairs_per_row;
  int width;
  const int* places;
  void* sorted;
};

void run_cuda(const GatherParams& params, Stream stream);

// out[i] = residual[i] + sigmoid(shared_logits[i]) * shared[i] + the sum over its `terms` pairs of
// weights[pair] * sorted[place]. A skipped pair counts as zeros, and an invalid one as NaN.
struct CombineParams {
  DType dtype;
  const void* sorted;
  bool fills_only = false;  // the rows of skipped and invalid pairs, with one term
  const int* places;
  int rows;
  int terms = 1;
  int width;
  const void* weights = nullptr;  // of Compute<T>
  const void* residual = nullptr;
  const void* shared = nullptr;
  const float* shared_logits = nullptr;
  void* out;
};

void run_cuda(const CombineParams& params, Stream stream);

}  // namespace opkiln::kernels::moe
