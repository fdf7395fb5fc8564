// Entry points of the GGUF kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/core/dtype.h"
#include "kernels/core/views.h"
#include "kernels/math/gate.h"
#include "kernels/moe/groups.h"

namespace opkiln::kernels::gguf {

struct Layout {
  int id;
  const char* name;
  int block_values;
  int block_bytes;
  int alignment;  // that the kernels need of each row
  int codebook_bytes;
  bool is_looked_up;           // whether its quants come from a table
  std::optional<DType> dtype;  // of an unquantized type that x could have too

  bool is_quantized() const { return block_values > 1; }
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
  Indices ids;
  int64_t rows;
  DType dtype;
  void* out;  // dense, at a multiple of 16

  // Negative for an id that is out of range.
  OPKILN_HOST_DEVICE int64_t source_of(int64_t row) const {
    if (!ids.is_given()) return row;
    const int64_t id = ids[row];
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

// plan/route.h chooses one.
enum class Route : uint8_t {
  kGemv,   // for a few rows of x, at the speed at which the weight can be read
  kGemm,   // CUDA, for more rows
  kDense,  // no kernel here: the caller dequantizes the weight in parts and multiplies those
};

// Makes the CUDA GEMM a grouped one. Each group's rows of x go with one expert, and the weight, the
// bias and the scale of GemmParams are those of the first.
struct GemmGroups {
  const moe::Group* list = nullptr;
  const int* count = nullptr;
  int experts = 1;
  int64_t expert_stride = 0;
  // Whether the even and the odd rows of the weight, which are gate and up, lie in two tensors.
  bool has_two_tensors = false;
  int64_t up_offset = 0;  // in bytes from gate
  const void* up_bias = nullptr;
  const float* up_scale = nullptr;
  // Whether the launch before took other groups of the same product, so that the two may overlap.
  bool follows_sibling = false;
};

// out = epilogue(x * weight^T), straight from the packed bytes. No size is zero.
struct GemmParams {
  Weight weight;
  DType dtype;  // of x, bias and out; float32 on the CPU
  Route route;
  // CUDA alone: the rows of the weight are gate and up in turn, and `out` is half as wide.
  bool is_gated = false;
  const void* x;
  int64_t rows;
  int64_t x_stride;  // in elements; on CUDA each row starts at a multiple of 16 bytes
  const void* bias;  // dense rows, or null; it is added before the gate
  void* out;
  int64_t out_stride;
  int64_t bias_stride = 0;  // if each row of x has a bias of its own, as a residual; never if gated
  const void* residual = nullptr;  // where fuses_residual, a second bias
  const float* scale = nullptr;    // a factor for each row of the weight
  math::Gate<float> gate;
  // Where fuses_norm: x first goes through an RMS norm with this weight, which is dense and starts
  // at a multiple of 16.
  const void* norm_weight = nullptr;
  bool has_float32_norm = false;     // and otherwise of x's dtype
  bool has_constant_weight = false;  // which no kernel that may still be running writes
  float epsilon = 0;
  void* workspace = nullptr;
  GemmGroups groups;
};

void run_cpu(const GemmParams& params);
int64_t cuda_workspace_bytes(const GemmParams& params);
void run_cuda(const GemmParams& params, Stream stream);

// Several GEMVs in one launch, where shares_launch. They differ in weight, bias, scale and out.
struct MultiGemvParams {
  static constexpr int kMaxParts = 4;

  std::span<const GemmParams> parts;
};

void run_cuda(const MultiGemvParams& params, Stream stream);

}  // namespace opkiln::kernels::gguf
