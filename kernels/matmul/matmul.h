// Entry points of the matrix product. The CPU has no kernel here: ops/ calls ATen's BLAS.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::matmul {

// An operand, seen as [batch, rows, K]. K is the dimension that is summed over, so the right
// operand appears transposed and the two are alike. Strides are in elements, and may be anything.
struct Operand {
  const void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t k_stride;
};

// All positive.
struct Shape {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
};

// out[b][i][j] = sum over d of a[b][i][d] * b[b][j][d].
struct Params {
  DType dtype;
  Shape shape;
  Operand a;
  Operand b;
  void* out;      // dense [batch, m, n]
  bool is_plain;  // one thread for each output
  void* workspace = nullptr;
};

// For a 16-bit product that cuBLAS computes faster. run_cuda is right for those too.
bool prefers_cublas(const Params& params);

int64_t cuda_workspace_bytes(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::matmul
