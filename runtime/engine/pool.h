// Tensors that grow together along their first dimension, and keep their contents.
#pragma once

#include "runtime/gguf/loader.h"

namespace opkiln::runtime {

class Pool {
 public:
  // Each shape is that of one unit, in `copies` tensors that share an allocation.
  Pool(std::vector<Shape> shapes, int64_t copies, at::TensorOptions options);

  int64_t size() const { return size_; }
  int64_t unit_bytes() const { return unit_bytes_; }
  // Less than the allocator has refused.
  int64_t limit() const { return refused_ - 1; }
  at::TensorList tensors() const { return tensors_; }

  // To `size`, or to less if the memory is not there. Addresses change.
  void grow(int64_t size);
  void release();
  void forget_refusal() { refused_ = INT32_MAX; }

 private:
  void resize(int64_t size);

  std::vector<Shape> shapes_;
  int64_t copies_;
  at::TensorOptions options_;
  int64_t unit_bytes_ = 0;
  int64_t size_ = 0;
  int64_t refused_ = INT32_MAX;
  std::vector<at::Tensor> tensors_;
};

}  // namespace opkiln::runtime
