// The loss of a packed head, a few tokens at a time. A token's gradient depends on no other, so it
// is found beside the loss, and the logits are never computed twice.

#include "ops/gguf/cross_entropy.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "kernels/cross_entropy/cross_entropy.h"
#include "ops/backend.h"
#include "ops/gguf/dense.h"
#include "ops/gguf/gemm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

constexpr Operator kCrossEntropy{"gguf_cross_entropy"};
// More logits at a time would read the weight less often.
constexpr int64_t kLogitBytes = int64_t{192} << 20;
constexpr int64_t kTileRows = 128;  // of a GEMM, which takes as long for part of a tile
constexpr int64_t kMaxClasses = int64_t{1} << 25;

GgufWeight check_loss(const Tensor& x, const Tensor& data, int64_t type, const Tensor& labels,
                      double softcap) {
  const Operator op = kCrossEntropy;
  check_float_or_double(op, "x", x.scalar_type());
  TORCH_CHECK(x.dim() > 0, op, "x must be [..., features], but has shape []");
  check_rank(op, "data", data, 2, "[rows, bytes_per_row]");
  check_same_device(op, {"data", data}, {"x", x});
  GgufWeight weight(op, data, type);
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(weight.columns()), op, "x must end in the ",
                  weight.columns(), " values of a ", weight.layout().name,
                  " row of data, but has shape ", x.sym_sizes());
  // A guard on a symbolic size would narrow the range of an exported program.
  const int64_t classes = data.sym_size(0).maybe_as_int().value_or(1);
  TORCH_CHECK(classes >= 1 && classes <= kMaxClasses, op,
              "data must have from 1 to 2^25 rows, but has ", classes);
  check_index(op, "labels", labels);
  check_same_device(op, {"labels", labels}, {"x", x});
  TORCH_CHECK(have_same_sizes(labels.sym_sizes(), x.sym_sizes().slice(0, x.dim() - 1)), op,
              "labels must have the leading dimensions of x (", x.sym_sizes(), "), but has shape ",
              labels.sym_sizes());
  TORCH_CHECK(softcap >= 0 && std::isfinite(static_cast<float>(softcap)), op,
              "softcap must be finite and not negative, but is ", softcap);
  return weight;
}

std::tuple<Tensor, Tensor> losses_and_gradient(const Tensor& x, const Tensor& data, int64_t type,
                                               const Tensor& labels, int64_t ignore_index,
                                               double softcap, bool wants_gradient) {
  const GgufWeight weight = check_loss(x, data, type, labels, softcap);
  const at::TensorOptions wide = x.options().dtype(c10::promoteTypes(x.scalar_type(), at::kFloat));
  const Tensor losses = at::empty_symint(labels.sym_sizes(), wide);
  const Tensor gradient = wants_gradient ? at::empty_symint(x.sym_sizes(), wide) : Tensor();
  if (!has_work(losses)) return {losses, gradient};

  const int64_t tokens = labels.numel();
  const int64_t columns = x.size(-1);
  const int64_t classes = data.size(0);
  const int64_t most = std::max<int64_t>(kLogitBytes / losses.element_size() / classes, 1);
  const int64_t step =
      tokens <= most || most < kTileRows ? std::min(tokens, most) : most / kTileRows * kTileRows;
  const Tensor rows = x.reshape({tokens, columns});
  const Tensor all_labels = labels.reshape({tokens});
  const Tensor buffer = at::empty({step, classes}, wide);
  // Tensor cores take 16 bits both ways. A scale keeps small probabilities within float16's range.
  const bool is_narrow = x.is_cuda() && x.element_size() == 2;
  const float scale = is_narrow && x.scalar_type() == at::kHalf ? 0x1p15f : 1;
  const Tensor slopes =
      is_narrow && wants_gradient ? at::empty(buffer.sizes(), x.options()) : buffer;
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const Tensor logits = buffer.narrow(0, 0, count);
    if (columns == 0) {
      logits.zero_();
    } else if (is_narrow) {
      multiply_dense_to_float32(logits, rows.narrow(0, first, count), weight);
    } else {
      multiply(logits, rows.narrow(0, first, count).to(wide), weight, /*bias=*/{});
    }
    run_on(x.device(),
           kernels::cross_entropy::Params{
               .dtype = dtype_of(logits),
               .rows = count,
               .classes = classes,
               .logits = logits.mutable_data_ptr(),
               .labels = indices_of(all_labels.narrow(0, first, count)),
               .ignored_label = ignore_index,
               .softcap = softcap,
               .losses = losses.view({tokens}).narrow(0, first, count).mutable_data_ptr(),
               .gradient = wants_gradient ? slopes.mutable_data_ptr() : nullptr,
               .gradient_dtype = dtype_of(slopes),
               .gradient_scale = scale});
    if (wants_gradient && columns > 0)
      multiply_backward(gradient.view({tokens, columns}).narrow(0, first, count),
                        slopes.narrow(0, 0, count), weight);
  }
  if (wants_gradient && scale != 1) gradient.div_(scale);
  return {losses, gradient};
}

}  // namespace

Tensor gguf_cross_entropy(const Tensor& x, const Tensor& data, int64_t type, const Tensor& labels,
                          int64_t ignore_index, double softcap) {
  return std::get<0>(losses_and_gradient(x, data, type, labels, ignore_index, softcap, false));
}

std::tuple<Tensor, Tensor> gguf_cross_entropy_with_gradient(const Tensor& x, const Tensor& data,
                                                            int64_t type, const Tensor& labels,
                                                            int64_t ignore_index, double softcap) {
  return losses_and_gradient(x, data, type, labels, ignore_index, softcap, true);
}

}  // namespace opkiln::ops
