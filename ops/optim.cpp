#include "ops/optim.h"

#include <ATen/ops/empty_like.h>

#include <map>
#include <utility>
#include <vector>

#include "kernels/optim/adam.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/mutation.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::optim::Number;
using kernels::optim::Numbers;
using kernels::optim::Settings;
using kernels::optim::Slot;

void check_one_element(Operator op, Named argument) {
  TORCH_SYM_CHECK(argument.tensor.sym_numel().sym_eq(1), op, argument.name,
                  " must have one element, but has shape ", argument.tensor.sym_sizes());
}

// Collects the tensors of one call, and checks all of them before it changes any.
class Updates {
 public:
  Updates(Operator op, const Settings& settings, Named anchor)
      : op_(op), settings_(settings), anchor_(anchor) {
    for (const auto& [name, beta] :
         {std::pair{"beta1", settings.beta1}, {"beta2", settings.beta2}}) {
      TORCH_CHECK(beta >= 0 && beta < 1, op, name, " must be in [0, 1), but is ", beta);
    }
    check_not_negative(op, "epsilon", settings.epsilon);
    check_not_negative(op, "weight_decay", settings.weight_decay);
  }

  // `place` is the tensors' in their lists, or -1.
  void add(int64_t place, const Tensor& params, const Tensor& grads, const Tensor& m,
           const Tensor& v, const Tensor* steps = nullptr) {
    const Named named[] = {{{"params", place}, params},
                           {{"grads", place}, grads},
                           {{"m", place}, m},
                           {{"v", place}, v}};
    check_float_or_double(op_, named[0].name, params.scalar_type());
    check_same_device(op_, named[0], anchor_);
    check_alike(op_, named[1], named[0]);
    check_same_or_float32(op_, named[2], named[0]);
    check_same_device(op_, named[2], named[0]);
    check_same_shape(op_, named[2], named[0]);
    check_alike(op_, named[3], named[2]);
    for (const int i : {0, 2, 3}) written_.push_back(named[i]);
    read_.push_back(named[1]);
    if (steps != nullptr) {
      written_.push_back({{"steps", place}, *steps});
      check_dtype(op_, written_.back().name, steps->scalar_type(), {at::kFloat});
      check_same_device(op_, written_.back(), named[0]);
      check_one_element(op_, written_.back());
    }
    states_.push_back({params, grads, m, v, steps});
  }

  // One that lies on the CPU is read now.
  Number number(Named argument, bool may_be_integer = false) {
    const Tensor& tensor = argument.tensor;
    const at::ScalarType dtype = tensor.scalar_type();
    if (may_be_integer) {
      check_dtype(op_, argument.name, dtype, {at::kInt, at::kLong, at::kFloat, at::kDouble});
    } else {
      check_dtype(op_, argument.name, dtype, {at::kFloat, at::kDouble});
    }
    check_one_element(op_, argument);
    if (!tensor.is_cpu() || tensor.dim() > 0) check_same_device(op_, argument, anchor_);
    read_.push_back(argument);
    if (tensor.is_cpu()) return {.given = tensor.item<double>()};
    using enum Number::Kind;
    return {.kind = dtype == at::kFloat    ? kFloat32
                    : dtype == at::kDouble ? kFloat64
                    : dtype == at::kInt    ? kInt32
                                           : kInt64,
            .address = tensor.is_meta() ? nullptr : tensor.const_data_ptr()};
  }

  void run(const Numbers& numbers) {
    if (numbers.lr.kind == Number::Kind::kGiven) check_not_negative(op_, "lr", numbers.lr.given);
    TORCH_CHECK(numbers.step.kind != Number::Kind::kGiven || numbers.step.given >= 1, op_,
                "step must be at least 1, but is ", numbers.step.given);
    check_all_disjoint(op_, written_, read_);
    for (const Named& argument : written_) mark_changed(argument.tensor);
    if (anchor_.tensor.is_meta()) return;

    std::map<std::pair<kernels::DType, bool>, std::vector<Slot>> groups;
    for (size_t i = 0; i < states_.size(); ++i) {
      const State& state = states_[i];
      const bool has_float32_moments = state.m.scalar_type() != state.params.scalar_type();
      groups[{dtype_of(state.params), has_float32_moments}].push_back(slot_of(state, i));
    }
    for (const auto& [types, slots] : groups) {
      run_on(anchor_.tensor.device(),
             kernels::optim::Params{types.first, types.second, slots, settings_, numbers});
    }
    for (const Copy& copy : copies_) {
      if (copy.is_written) copy.original.copy_(copy.dense);
    }
  }

 private:
  struct State {
    const Tensor& params;
    const Tensor& grads;
    const Tensor& m;
    const Tensor& v;
    const Tensor* steps;
  };

  struct Copy {
    const Tensor& original;
    Tensor dense;
    bool is_written;
  };

  // The kernels take four dense arrays in one order. A tensor that lies otherwise goes by a copy.
  Slot slot_of(const State& state, size_t place) {
    const Tensor model =
        state.params.is_non_overlapping_and_dense() ? state.params : state.params.contiguous();
    const auto dense = [&](const Tensor& tensor, bool is_written) -> const Tensor& {
      for (int64_t dim = 0; dim < model.dim(); ++dim) {
        if (model.size(dim) == 1 || tensor.stride(dim) == model.stride(dim)) continue;
        copies_.push_back(
            {tensor, at::empty_like(model, tensor.options()).copy_(tensor), is_written});
        return copies_.back().dense;
      }
      return tensor;
    };
    return {
        .params = dense(state.params, true).mutable_data_ptr(),
        .grads = dense(state.grads, false).const_data_ptr(),
        .m = dense(state.m, true).mutable_data_ptr(),
        .v = dense(state.v, true).mutable_data_ptr(),
        .steps_taken = state.steps == nullptr ? nullptr : state.steps->mutable_data_ptr<float>(),
        .count = model.numel(),
        .stream = static_cast<uint32_t>(place)};
  }

  Operator op_;
  Settings settings_;
  Named anchor_;  // whose device is the call's
  std::vector<State> states_;
  std::vector<Named> written_;
  std::vector<Named> read_;
  std::vector<Copy> copies_;
};

template <bool kDecoupled>
constexpr Operator kSingle{kDecoupled ? "adamw_update" : "adam_update"};

}  // namespace

template <bool kDecoupled>
void adam_update(const Tensor& params, const Tensor& grads, const Tensor& m, const Tensor& v,
                 double lr, double beta1, double beta2, double epsilon, double weight_decay,
                 c10::SymInt step) {  // NOLINT(performance-unnecessary-value-param): the schema's
  Updates updates(kSingle<kDecoupled>, {beta1, beta2, epsilon, weight_decay, kDecoupled},
                  {"params", params});
  updates.add(-1, params, grads, m, v);
  // A symbolic step is checked when the program runs.
  const auto count = static_cast<double>(step.maybe_as_int().value_or(1));
  updates.run({.lr = {.given = lr}, .step = {.given = count}});
}

template <bool kDecoupled>
void adam_update_tensor(const Tensor& params, const Tensor& grads, const Tensor& m, const Tensor& v,
                        const Tensor& lr, double beta1, double beta2, double epsilon,
                        double weight_decay, const Tensor& step) {
  Updates updates(kSingle<kDecoupled>, {beta1, beta2, epsilon, weight_decay, kDecoupled},
                  {"params", params});
  updates.add(-1, params, grads, m, v);
  updates.run({.lr = updates.number({"lr", lr}),
               .step = updates.number({"step", step}, /*may_be_integer=*/true)});
}

template decltype(adam_update<false>) adam_update<false>;
template decltype(adam_update<true>) adam_update<true>;
template decltype(adam_update_tensor<false>) adam_update_tensor<false>;
template decltype(adam_update_tensor<true>) adam_update_tensor<true>;

void adam_update_many(at::TensorList params, at::TensorList grads, at::TensorList m,
                      at::TensorList v, at::TensorList steps, const Tensor& lr, double beta1,
                      double beta2, double epsilon, double weight_decay, bool decoupled,
                      bool maximize, const std::optional<Tensor>& grad_scale,
                      const std::optional<Tensor>& found_inf,
                      std::optional<int64_t> rounding_seed) {
  const Operator op{"adam_update_many"};
  for (const auto& [name, list] :
       {std::pair{"grads", grads}, {"m", m}, {"v", v}, {"steps", steps}}) {
    TORCH_CHECK(list.size() == params.size(), op, name, " must have as many tensors as params (",
                params.size(), "), but has ", list.size());
  }
  Updates updates(op,
                  {beta1, beta2, epsilon, weight_decay, decoupled, maximize,
                   rounding_seed.has_value(), static_cast<uint64_t>(rounding_seed.value_or(0))},
                  params.empty() ? Named{"lr", lr} : Named{{"params", 0}, params[0]});
  for (int64_t i = 0; i < std::ssize(params); ++i) {
    updates.add(i, params[i], grads[i], m[i], v[i], &steps[i]);
  }
  Numbers numbers{.lr = updates.number({"lr", lr})};
  if (grad_scale.has_value()) numbers.grad_scale = updates.number({"grad_scale", *grad_scale});
  if (found_inf.has_value()) numbers.found_inf = updates.number({"found_inf", *found_inf});
  updates.run(numbers);
}

}  // namespace opkiln::ops
