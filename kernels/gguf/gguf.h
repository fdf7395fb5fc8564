// Entry points of the GGUF kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::gguf {

struct Layout {
  int id;
  const char* name;
  int block_values;
  int block_bytes;
  int alignment;               // that the kernels need of each row
  std::optional<DType> dtype;  // of an unquantized type
};

// The ggml types that have kernels here.
std::span<const Layout> layouts();
// For the id of one of those.
const Layout& layout_of(int64_t id);

// A packed matrix. Its rows start at multiples of the layout's alignment, and have whole blocks.
struct Weight {
  int type;
  const uint8_t* data;
  int64_t rows;
  int64_t columns;  // in values
  int64_t row_stride;
};

// out[i] = weight[ids[i]], or NaN where there is no such row. Without ids, out[i] = weight[i].
struct DequantizeParams {
  Weight weight;
  const void* ids;  // dense
  bool has_wide_ids;
  int64_t rows;
  DType dtype;
  void* out;  // dense, at a multiple of 16

  // Negative for an id that is out of range.
  OPKILN_HOST_DEVICE int64_t source_of(int64_t row) const {
    if (ids == nullptr) return row;
    const int64_t id = has_wide_ids ? static_cast<const int64_t*>(ids)[row]
                                    : static_cast<const int32_t*>(ids)[row];
    return id < weight.rows ? id : -1;
  }
};

void run_cpu(const DequantizeParams& params);
void run_cuda(const DequantizeParams& params, Stream stream);

// Blocks of gguf/formats/split_q4_k.h. A row's last block may be cut short. All arrays are dense,
// and `packed` starts at a multiple of 16.
struct SplitDequantizeParams {
  const uint8_t* packed;
  const void* scales;
  const void* mins;
  int64_t rows;
  int64_t columns;
  void* out;  // float16, at a multiple of 16
};

void run_cpu(const SplitDequantizeParams& params);
void run_cuda(const SplitDequantizeParams& params, Stream stream);

// out = x * weight^T + bias, straight from the packed bytes. No size is zero.
struct GemmParams {
  Weight weight;
  DType dtype;  // of x, bias and out; float32 on the CPU
  const void* x;
  int64_t rows;
  int64_t x_stride;  // in elements; on CUDA each row starts at a multiple of 16 bytes
  const void* bias;  // dense rows, or null
  void* out;
  int64_t out_stride;
  int64_t bias_stride = 0;  // if each row of x has a bias of its own
  // CUDA alone, with no bias: out[i] = silu(product[2 * i]) * product[2 * i + 1].
  bool is_gated = false;
  // Where cuda_normalizes: x first goes through an RMS norm with this weight, which has x's dtype,
  // is dense and starts at a multiple of 16.
  const void* norm_weight = nullptr;
  float epsilon = 0;
  void* workspace = nullptr;
};

// Whether the kernels here take such a product. If not, the caller dequantizes the weight in parts
// and multiplies dense matrices. None looks at an address or a stride.
bool cpu_takes(const GemmParams& product);
bool cuda_takes(const GemmParams& product);
bool cuda_normalizes(const GemmParams& product);

void run_cpu(const GemmParams& product);
int64_t cuda_workspace_bytes(const GemmParams& product);
void run_cuda(const GemmParams& product, Stream stream);

// Two products of one x that cuda_normalizes. Some pairs can share a launch.
struct DualGemmParams {
  GemmParams first;
  GemmParams second;
};

bool cuda_takes(const DualGemmParams& dual);
void run_cuda(const DualGemmParams& dual, Stream stream);

}  // namespace opkiln::kernels::gguf
