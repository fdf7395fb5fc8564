#include "runtime/engine/pool.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "runtime/engine/device.h"

namespace opkiln::runtime {

Pool::Pool(std::vector<Shape> shapes, int64_t copies, at::TensorOptions options)
    : shapes_(std::move(shapes)),
      copies_(copies),
      options_(options),
      tensors_(copies * shapes_.size()) {
  for (const Shape& shape : shapes_)
    unit_bytes_ += copies * c10::multiply_integers(shape) * int64_t(options.dtype().itemsize());
}

void Pool::grow(int64_t size) {
  for (; size > size_; size = (size + size_) / 2) {
    try {
      resize(size);
      size_ = size;
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) throw;
      if (size_ > 0) refused_ = size;
    }
  }
}

// A shape at a time, so that the old and the new tensors never all exist together.
void Pool::resize(int64_t size) {
  auto tensor = tensors_.begin();
  for (Shape shape : shapes_) {
    shape.insert(shape.begin(), {copies_, size});
    for (const at::Tensor& larger : at::empty(shape, options_).unbind(0)) {
      if (size_ > 0) {
        larger.narrow(0, 0, size_).copy_(tensor->narrow(0, 0, size_));
        // It may have been allocated for another stream, whose next allocation could get it.
        if (!tensor->is_cpu()) tensor->record_stream(current_stream(tensor->device()));
      }
      *tensor++ = larger;
    }
  }
}

void Pool::release() {
  std::ranges::fill(tensors_, at::Tensor());
  size_ = 0;
  forget_refusal();
}

}  // namespace opkiln::runtime
