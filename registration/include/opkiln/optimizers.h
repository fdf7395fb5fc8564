// libtorch's Adam and AdamW, with each group's step done by one operator. Options, groups,
// schedulers and saved files are libtorch's. opkiln.h leaves this header out: it is slow to
// compile.
#pragma once

#include <opkiln/optim.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include <memory>
#include <type_traits>
#include <unordered_map>
#include <vector>

namespace opkiln::optim {

template <class Stock, class Options, class State>
class Fused : public Stock {
 public:
  using Stock::Stock;

  // For 16-bit parameters; the first is on by default. Neither is saved, so set them before a load
  // or the first step.
  void keep_float32_moments(bool is_on = true) { has_float32_moments_ = is_on; }
  void round_stochastically(bool is_on = true) { rounds_stochastically_ = is_on; }

  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure != nullptr) {
      const at::AutoGradMode with_gradients(true);
      loss = closure();
    }
    const at::NoGradGuard without_gradients;
    for (const auto& group : this->param_groups_) {
      TORCH_CHECK(!options_of(group).amsgrad(), "opkiln::optim does not have the option amsgrad");
    }
    for (size_t place = 0; place < this->param_groups_.size(); ++place) update_group(place);
    return loss;
  }

  // The counts of steps live beside the parameters. They reach state() only here.
  void save(torch::serialize::OutputArchive& archive) const override {
    for (const auto& [key, state] : this->state_) {
      if (const auto count = steps_.find(key); count != steps_.end()) {
        static_cast<State&>(*state).step(count->second.template item<int64_t>());
      }
    }
    Stock::save(archive);
  }

  void load(torch::serialize::InputArchive& archive) override {
    this->state_.clear();
    steps_.clear();
    Stock::load(archive);
  }

 private:
  struct Lists {
    std::vector<at::Tensor> params, grads, m, v, steps;
  };

  static const Options& options_of(const torch::optim::OptimizerParamGroup& group) {
    return static_cast<const Options&>(group.options());
  }

  void update_group(size_t place) {
    std::unordered_map<at::Device, Lists> by_device;
    for (const at::Tensor& param : this->param_groups_[place].params()) {
      if (param.grad().defined()) add(by_device[param.device()], param);
    }
    const Options& options = options_of(this->param_groups_[place]);
    const auto [beta1, beta2] = options.betas();
    const at::Tensor lr = at::scalar_tensor(options.lr(), at::kDouble);
    const auto seed = rounds_stochastically_ ? std::optional<int64_t>(place) : std::nullopt;
    for (const auto& [device, lists] : by_device) {
      adam_update_many(lists.params, lists.grads, lists.m, lists.v, lists.steps, lr, beta1, beta2,
                       options.eps(), options.weight_decay(),
                       std::is_same_v<Stock, torch::optim::AdamW>, /*maximize=*/false, {}, {},
                       seed);
    }
  }

  void add(Lists& lists, const at::Tensor& param) {
    TORCH_CHECK(!param.grad().is_sparse(), "opkiln::optim does not take sparse gradients");
    auto& stored = this->state_[param.unsafeGetTensorImpl()];
    at::Tensor& steps = steps_[param.unsafeGetTensorImpl()];
    if (stored == nullptr || !steps.defined()) {
      if (stored == nullptr) stored = std::make_unique<State>();
      auto& state = static_cast<State&>(*stored);
      const bool widens = has_float32_moments_ && param.element_size() == 2;
      const auto options = param.options().dtype(widens ? at::kFloat : param.scalar_type());
      for (at::Tensor* moment : {&state.exp_avg(), &state.exp_avg_sq()}) {
        *moment = moment->defined() ? moment->to(options) : at::zeros_like(param, options);
      }
      steps = at::scalar_tensor(state.step(), options.dtype(at::kFloat));
    }
    const auto& state = static_cast<const State&>(*stored);
    lists.params.push_back(param);
    lists.grads.push_back(param.grad());
    lists.m.push_back(state.exp_avg());
    lists.v.push_back(state.exp_avg_sq());
    lists.steps.push_back(steps);
  }

  std::unordered_map<void*, at::Tensor> steps_;
  bool has_float32_moments_ = true;
  bool rounds_stochastically_ = false;
};

using Adam = Fused<torch::optim::Adam, torch::optim::AdamOptions, torch::optim::AdamParamState>;
using AdamW = Fused<torch::optim::AdamW, torch::optim::AdamWOptions, torch::optim::AdamWParamState>;

}  // namespace opkiln::optim
