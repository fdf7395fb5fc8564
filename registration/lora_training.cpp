// A packed layer with a trainable LoRA as one node of the autograd graph, for opkiln.hf. A step of
// tuning is bound by the host, so what counts here is few launches and few saved tensors.

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/scalar_tensor.h>
#include <opkiln/gguf.h>

#include "ops/checks.h"
#include "registration/autocast.h"
#include "registration/autograd.h"
#include "registration/library.h"

namespace opkiln::registration {
namespace {

using at::Tensor;

constexpr ops::Operator kLoraLinear{"_gguf_lora_linear"};

// In x's dtype, and in one tensor, since a checkpoint calls Python for each that is saved.
struct Factors {
  Factors(Tensor buffer, int64_t rank, int64_t columns, int64_t rows) : all(std::move(buffer)) {
    int64_t start = 0;
    const auto next = [&](int64_t height, int64_t width) {
      return all.as_strided({height, width}, {width, 1},
                            std::exchange(start, start + height * width) + all.storage_offset());
    };
    scaled_a = next(rank, columns);
    b = next(rows, rank);
    hidden = next(all.numel() / rank - columns - rows, rank);
  }

  Tensor all;
  Tensor scaled_a;
  Tensor b;
  Tensor hidden;  // x * scaled_a^T
};

// alpha * left^T * right. A GPU gives float32 at once, which spares a cast.
Tensor gradient_of_factor(const Tensor& left, const Tensor& right, double alpha,
                          at::ScalarType dtype) {
  const bool widens = left.is_cuda() && left.element_size() == 2 && dtype == at::kFloat;
  Tensor out = left.new_empty({left.size(1), right.size(1)}, widens ? dtype : left.scalar_type());
  return widens ? at::addmm_out(out, out, left.t(), right, dtype, 0, alpha)
                : out.addmm_(left.t(), right, 0, alpha);
}

struct Frozen {
  Tensor data;
  int64_t type;
  std::optional<Tensor> scale;
  double scaling;
};

// Its result has the right shape, and no values yet.
struct LoraLinear : torch::autograd::Function<LoraLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& a, const Tensor& b,
                        const std::optional<Tensor>& dropped, const Factors& factors,
                        const Frozen& frozen) {
    context->save_for_backward({dropped.value_or(x), factors.all});
    context->saved_data = {{"data", frozen.data},
                           {"type", frozen.type},
                           {"scale", frozen.scale},
                           {"scaling", frozen.scaling},
                           {"rank", a.size(0)},
                           {"dtype", a.scalar_type()},
                           {"has_dropout", dropped.has_value()}};
    at::DimVector shape(x.sizes());
    shape.back() = b.size(0);
    return x.new_empty_strided(shape, at::DimVector(shape.size(), 0));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(), kLoraLinear, "there is no second derivative");
    const variable_list saved = context->get_saved_variables();
    auto& facts = context->saved_data;
    const bool has_dropout = facts["has_dropout"].toBool();
    const at::ScalarType dtype = facts["dtype"].toScalarType();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const LowerPrecision no_autocast(grads[0].device().type());
    const Tensor& x = saved[0];
    const Tensor grad = grads[0].flatten(0, -2);
    const Factors factors(saved[1], facts["rank"].toInt(), x.size(-1), grad.size(1));
    const Tensor grad_hidden = at::mm(grad, factors.b);

    variable_list gradients(6);
    if (context->needs_input_grad(0)) {
      gradients[0] =
          opkiln::gguf_linear_backward(grads[0], facts["data"].toTensor(), facts["type"].toInt(),
                                       facts["scale"].toOptional<Tensor>());
      if (!has_dropout) gradients[0].flatten(0, -2).addmm_(grad_hidden, factors.scaled_a);
    }
    if (context->needs_input_grad(1))
      gradients[1] =
          gradient_of_factor(grad_hidden, x.flatten(0, -2), facts["scaling"].toDouble(), dtype);
    if (context->needs_input_grad(2))
      gradients[2] = gradient_of_factor(grad, factors.hidden, 1, dtype);
    if (has_dropout && context->needs_input_grad(3))
      gradients[3] = at::mm(grad_hidden, factors.scaled_a).view(x.sizes());
    return gradients;
  }
};

// gguf_linear(x, data, type, bias, scale) + scaling * dropped * a^T * b^T, in the dtype of x.
Tensor lora_linear(const Tensor& x, const Tensor& data, int64_t type,
                   const std::optional<Tensor>& bias, const std::optional<Tensor>& scale,
                   const Tensor& a, const Tensor& b, double scaling,
                   const std::optional<Tensor>& dropped) {
  TORCH_CHECK(x.dim() >= 2 && a.dim() == 2 && b.dim() == 2 && a.size(0) > 0 &&
                  a.size(0) == b.size(1) && a.size(1) == x.size(-1),
              kLoraLinear,
              "x, a and b must be [..., columns], [rank, columns] and [rows, rank], but are ",
              x.sizes(), ", ", a.sizes(), " and ", b.sizes());
  const LowerPrecision no_autocast(x.device().type());
  const Factors factors = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensor rows = dropped.value_or(x).flatten(0, -2);
    Factors made(x.new_empty({a.size(0) * (a.size(1) + b.size(0) + rows.size(0))}), a.size(0),
                 a.size(1), b.size(0));
    scaling == 1 ? made.scaled_a.copy_(a)
                 : at::mul_out(made.scaled_a, a, at::scalar_tensor(scaling, at::kDouble));
    made.b.copy_(b);
    at::mm_out(made.hidden, rows, made.scaled_a.t());
    return made;
  }();
  // The node saves its tensors before the layer's product. A checkpoint stops at the last that it
  // needs, and so skips its last product.
  const bool records = involves_autograd(x) || involves_autograd(a) || involves_autograd(b);
  Tensor node =
      records ? LoraLinear::apply(x, a, b, dropped, factors, Frozen{data, type, scale, scaling})
              : Tensor();

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Tensor result = opkiln::gguf_linear(x, data, type, bias, scale);
  result.flatten(0, -2).addmm_(factors.hidden, factors.b.t());
  if (!records) return result;
  node.set_data(result);
  return node;
}

}  // namespace

void register_lora_training(torch::Library& library) {
  library.def(
      "_gguf_lora_linear(Tensor x, Tensor data, int type, Tensor? bias, Tensor? scale, Tensor a, "
      "Tensor b, float scaling, Tensor? dropped) -> Tensor",
      TORCH_FN(lora_linear));
}

}  // namespace opkiln::registration
