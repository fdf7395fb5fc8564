// A tensor of GGUF blocks, checked against its type.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gguf/gguf.h"
#include "ops/checks.h"

namespace opkiln::ops {

class GgufWeight {
 public:
  GgufWeight(Operator op, const at::Tensor& data, int64_t type);

  // With a float32 factor for each row, if one is given. Only products apply it.
  GgufWeight scaled(Operator op, const std::optional<at::Tensor>& scale) const;

  const at::Tensor& scale() const { return scale_; }
  const at::Tensor& data() const { return data_; }
  const kernels::gguf::Layout& layout() const { return *layout_; }
  // The values in a row.
  c10::SymInt columns() const;

  // The rest is for real tensors. This one merges the leading dimensions, which the others need.
  GgufWeight as_matrix() const;
  // Or this one, of [experts, rows, bytes_per_row].
  GgufWeight expert(int64_t index) const;
  GgufWeight rows(int64_t first, int64_t count) const;
  // Both count values, in whole blocks.
  GgufWeight column_range(int64_t first, int64_t count) const;

  // Whether kernels can read it where it is. In a file that always holds.
  bool is_readable() const;
  GgufWeight readable() const;
  kernels::gguf::Weight for_kernels() const;

  // The values as a dense matrix that shares the memory, if they are stored as `dtype`.
  std::optional<at::Tensor> viewed_as(at::ScalarType dtype) const;
  // Fills `out` with the rows that `ids` names, or with all of them.
  void dequantize_into(const at::Tensor& out, const at::Tensor& ids = {}) const;

 private:
  GgufWeight(at::Tensor data, const kernels::gguf::Layout* layout, at::Tensor scale = {})
      : data_(std::move(data)), layout_(layout), scale_(std::move(scale)) {}

  at::Tensor data_;
  const kernels::gguf::Layout* layout_;
  at::Tensor scale_;
};

}  // namespace opkiln::ops
