// Schemas and public functions of Adam and AdamW.

#include "ops/optim.h"

#include <opkiln/optim.h>

#include "registration/in_place.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

void adam_update(const Tensor& params, const Tensor& grads, const Tensor& m, const Tensor& v,
                 double lr, double beta1, double beta2, double epsilon, double weight_decay,
                 c10::SymInt step) {
  call<ops::adam_update<false>>("opkiln::adam_update", params, grads, m, v, lr, beta1, beta2,
                                epsilon, weight_decay, std::move(step));
}

void adam_update_tensor(const Tensor& params, const Tensor& grads, const Tensor& m, const Tensor& v,
                        const Tensor& lr, double beta1, double beta2, double epsilon,
                        double weight_decay, const Tensor& step) {
  call<ops::adam_update_tensor<false>>("opkiln::adam_update.tensor", params, grads, m, v, lr, beta1,
                                       beta2, epsilon, weight_decay, step);
}

void adamw_update(const Tensor& params, const Tensor& grads, const Tensor& m, const Tensor& v,
                  double lr, double beta1, double beta2, double epsilon, double weight_decay,
                  c10::SymInt step) {
  call<ops::adam_update<true>>("opkiln::adamw_update", params, grads, m, v, lr, beta1, beta2,
                               epsilon, weight_decay, std::move(step));
}

void adamw_update_tensor(const Tensor& params, const Tensor& grads, const Tensor& m,
                         const Tensor& v, const Tensor& lr, double beta1, double beta2,
                         double epsilon, double weight_decay, const Tensor& step) {
  call<ops::adam_update_tensor<true>>("opkiln::adamw_update.tensor", params, grads, m, v, lr, beta1,
                                      beta2, epsilon, weight_decay, step);
}

void adam_update_many(at::TensorList params, at::TensorList grads, at::TensorList m,
                      at::TensorList v, at::TensorList steps, const Tensor& lr, double beta1,
                      double beta2, double epsilon, double weight_decay, bool decoupled,
                      bool maximize, const std::optional<Tensor>& grad_scale,
                      const std::optional<Tensor>& found_inf,
                      std::optional<int64_t> rounding_seed) {
  call<ops::adam_update_many>("opkiln::adam_update_many", params, grads, m, v, steps, lr, beta1,
                              beta2, epsilon, weight_decay, decoupled, maximize, grad_scale,
                              found_inf, rounding_seed);
}

namespace registration {
namespace {

template <bool kDecoupled>
void define_single(torch::Library& library, const char* name) {
  const auto schema = [&](const char* overload, const char* lr, const char* step) {
    return c10::str(
        name, overload, "(Tensor(a!) params, Tensor grads, Tensor(b!) m, Tensor(c!) v, ", lr,
        " lr, float beta1, float beta2, float epsilon, float weight_decay, ", step, " step) -> ()");
  };
  define_in_place<ops::adam_update<kDecoupled>>(library, schema("", "float", "SymInt").c_str());
  define_in_place<ops::adam_update_tensor<kDecoupled>>(
      library, schema(".tensor", "Tensor", "Tensor").c_str());
}

}  // namespace

void register_optim(torch::Library& library) {
  define_single<false>(library, "adam_update");
  define_single<true>(library, "adamw_update");
  define_in_place<ops::adam_update_many>(
      library,
      "adam_update_many(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] m, Tensor(c!)[] v, "
      "Tensor(d!)[] steps, Tensor lr, float beta1, float beta2, float epsilon, float weight_decay, "
      "*, bool decoupled=False, bool maximize=False, Tensor? grad_scale=None, "
      "Tensor? found_inf=None, int? rounding_seed=None) -> ()");
}

}  // namespace registration
}  // namespace opkiln
