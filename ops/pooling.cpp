#include "ops/pooling.h"

#include <algorithm>

#include "kernels/pooling/pooling.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/layout.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::pooling::kMaxExtent;

// The height or the width, with the arguments that belong to it.
struct Side {
  char letter;
  c10::SymInt size;
  int64_t kernel;
  int64_t stride;
  int64_t pad;

  void check(Operator op) const {
    const auto check_range = [&](const char* name, int64_t value, int64_t low, int64_t high) {
      TORCH_CHECK(value >= low && value <= high, op, name, letter, " must be from ", low, " to ",
                  high, ", but is ", value);
    };
    check_range("kernel_", kernel, 1, kMaxExtent);
    check_range("stride_", stride, 1, kMaxExtent);
    check_range("pad_", pad, 0, kernel / 2);
    const int64_t least = std::max<int64_t>(1, kernel - 2 * pad);
    TORCH_SYM_CHECK(size.sym_ge(least), op, "the input's ", letter == 'h' ? "height" : "width",
                    " must be at least ", least, " to hold a window, but is ", size);
  }

  c10::SymInt windows() const { return (size + 2 * pad - kernel) / stride + 1; }

  kernels::pooling::Axis axis() const {
    return {static_cast<int>(size.expect_int()), static_cast<int>(windows().expect_int()),
            static_cast<int>(kernel), static_cast<int>(stride), static_cast<int>(pad)};
  }
};

class Geometry {
 public:
  // Results lie in memory as `model` does: channels-last, or else row-major.
  Geometry(Operator op, const Tensor& model, Side rows, Side columns)
      : model_(model),
        rows_(std::move(rows)),
        columns_(std::move(columns)),
        channel_(model.dim() - 3),
        order_(memory_order(model.sym_sizes(), model, model)) {
    rows_.check(op);
    columns_.check(op);
    is_channels_last_ = std::ranges::find(order_, channel_) > order_.begin() + channel_;
    std::ranges::sort(order_);
    if (is_channels_last_) std::rotate(order_.end() - 3, order_.end() - 2, order_.end());

    // Symbolic sizes are checked when the program runs.
    const auto height = rows_.size.maybe_as_int().value_or(1);
    const auto width = columns_.size.maybe_as_int().value_or(1);
    const int64_t depth = is_channels_last_ ? model.sym_size(-3).maybe_as_int().value_or(1) : 1;
    TORCH_CHECK(height <= kMaxExtent && depth <= kMaxExtent / width && height * width <= INT32_MAX,
                op, "an image must have fewer than 2^31 places, and at most 2^28 rows and 2^28",
                " elements in a row, but is ", height, " x ", width, " x ", depth);
  }

  at::SymDimVector input_shape() const { return shape(rows_.size, columns_.size); }
  at::SymDimVector output_shape() const { return shape(rows_.windows(), columns_.windows()); }
  at::IntArrayRef order() const { return order_; }

  void run(bool is_backward, const Tensor& from, const Tensor& to, const Tensor& indices) const {
    const Tensor dense = dense_in_order(from, order_);
    const Tensor dense_indices = dense_in_order(indices, order_);
    const int64_t batch = channel_ == 0 ? 1 : model_.size(0);
    const int64_t channels = model_.size(channel_);
    run_on(to.device(),
           kernels::pooling::Params{
               .dtype = dtype_of(to),
               .is_backward = is_backward,
               .images = is_channels_last_ ? batch : batch * channels,
               .rows = rows_.axis(),
               .columns = columns_.axis(),
               .depth = is_channels_last_ ? static_cast<int>(channels) : 1,
               .from = dense.const_data_ptr(),
               .to = to.mutable_data_ptr(),
               .indices = const_cast<int32_t*>(dense_indices.const_data_ptr<int32_t>())});
  }

 private:
  at::SymDimVector shape(const c10::SymInt& height, const c10::SymInt& width) const {
    at::SymDimVector sizes(model_.sym_sizes().slice(0, channel_ + 1));
    sizes.append({height, width});
    return sizes;
  }

  const Tensor& model_;
  Side rows_;
  Side columns_;
  int64_t channel_;
  at::DimVector order_;
  bool is_channels_last_;
};

void check_images(Operator op, Named images) {
  check_float_or_double(op, images.name, images.tensor.scalar_type());
  if (images.tensor.dim() == 3) return;
  check_rank(op, images.name, images.tensor, 4,
             "[batch, channels, height, width], with or without the batch");
}

}  // namespace

std::tuple<Tensor, Tensor> max_pool2d_forward(const Tensor& input, int64_t kernel_h,
                                              int64_t kernel_w, int64_t stride_h, int64_t stride_w,
                                              int64_t pad_h, int64_t pad_w) {
  const Operator op{"max_pool2d_forward"};
  check_images(op, {"input", input});
  const Geometry geometry(op, input, {'h', input.sym_size(-2), kernel_h, stride_h, pad_h},
                          {'w', input.sym_size(-1), kernel_w, stride_w, pad_w});
  const at::SymDimVector shape = geometry.output_shape();
  Tensor output = empty_in_order(shape, geometry.order(), input.options());
  Tensor indices = empty_in_order(shape, geometry.order(), input.options().dtype(at::kInt));
  if (has_work(output)) geometry.run(/*is_backward=*/false, input, output, indices);
  return {std::move(output), std::move(indices)};
}

Tensor max_pool2d_backward(const Tensor& grad_output, const Tensor& indices, c10::SymInt height,
                           c10::SymInt width, int64_t kernel_h, int64_t kernel_w, int64_t stride_h,
                           int64_t stride_w, int64_t pad_h, int64_t pad_w) {
  const Operator op{"max_pool2d_backward"};
  const Named gradient{"grad_output", grad_output};
  check_images(op, gradient);
  check_dtype(op, "indices", indices.scalar_type(), {at::kInt});
  check_same_device(op, {"indices", indices}, gradient);
  check_same_shape(op, {"indices", indices}, gradient);
  const Geometry geometry(op, indices, {'h', std::move(height), kernel_h, stride_h, pad_h},
                          {'w', std::move(width), kernel_w, stride_w, pad_w});
  const at::SymDimVector pooled = geometry.output_shape();
  TORCH_CHECK(have_same_sizes(grad_output.sym_sizes(), pooled), op,
              "grad_output must have the pooled shape ", c10::SymIntArrayRef(pooled), ", but has ",
              grad_output.sym_sizes());
  Tensor out = empty_in_order(geometry.input_shape(), geometry.order(), grad_output.options());
  if (has_work(out)) geometry.run(/*is_backward=*/true, grad_output, out, indices);
  return out;
}

}  // namespace opkiln::ops
