// The optimizer classes beside libtorch's.

#include <gtest/gtest.h>
#include <opkiln/optimizers.h>
#include <torch/cuda.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <sstream>

namespace {

using at::Tensor;

// Least squares in two groups. The last parameter never has a gradient.
template <class Optimizer, class Options>
struct Fit {
  explicit Fit(at::TensorOptions where)
      : target(at::linspace(-1, 1, 300, where)),
        params{at::ones(300, where).requires_grad_(), at::ones({}, where).requires_grad_(),
               at::ones(2, where).requires_grad_()},
        optimizer(std::vector{params[0]}, Options(0.01).weight_decay(0.1)) {
    optimizer.add_param_group({{params[1], params[2]}, std::make_unique<Options>(0.003)});
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.step([&] {
        optimizer.zero_grad();
        Tensor loss = (params[0] + params[1] - target).square().sum();
        loss.backward();
        return loss;
      });
    }
  }

  template <class Other>
  void resume(const Other& other) {
    std::stringstream file;
    torch::save(other.optimizer, file);
    torch::load(optimizer, file);
    for (size_t i = 0; i < params.size(); ++i) params[i].detach().copy_(other.params[i].detach());
  }

  template <class Other>
  double distance(const Other& other) const {
    return (at::hstack(params) - at::hstack(other.params)).abs().max().template item<double>();
  }

  Tensor target;
  std::vector<Tensor> params;
  Optimizer optimizer;
};

template <class Ours, class Stock, class Options>
void check_against_stock(at::Device device) {
  const auto where = at::dtype(at::kDouble).device(device);
  Fit<Ours, Options> ours(where), from_stock(where);
  Fit<Stock, Options> stock(where), from_ours(where);
  torch::optim::StepLR our_schedule(ours.optimizer, 1, 0.5), schedule(stock.optimizer, 1, 0.5);
  for (int stage = 0; stage < 4; ++stage) {
    ours.train(50);
    stock.train(50);
    our_schedule.step();
    schedule.step();
  }
  EXPECT_LT(ours.distance(stock), 1e-12);

  from_stock.train(3);  // whose state the load must replace
  from_stock.resume(stock);
  from_ours.resume(ours);
  stock.train(20);
  from_stock.train(20);
  from_ours.train(20);
  EXPECT_LT(from_stock.distance(stock), 1e-12);
  EXPECT_LT(from_ours.distance(stock), 1e-12);
}

void check_both(at::Device device) {
  namespace stock = torch::optim;
  check_against_stock<opkiln::optim::Adam, stock::Adam, stock::AdamOptions>(device);
  check_against_stock<opkiln::optim::AdamW, stock::AdamW, stock::AdamWOptions>(device);
}

TEST(Optimizers, TrackLibtorchAndShareItsFiles) { check_both(at::kCPU); }

TEST(Optimizers, TrackLibtorchAndShareItsFilesOnCuda) {
  if (!OPKILN_WITH_CUDA || !torch::cuda::is_available()) GTEST_SKIP() << "needs a GPU";
  check_both(at::kCUDA);
}

TEST(Optimizers, SmallUpdatesReachBFloat16) {
  const Tensor param = at::ones(20000, at::kBFloat16).requires_grad_();
  param.mutable_grad() = at::ones_like(param);
  opkiln::optim::Adam optimizer(std::vector{param}, 1e-4);
  optimizer.round_stochastically();
  for (int step = 0; step < 100; ++step) optimizer.step();
  EXPECT_NEAR(param.mean(at::kDouble).item<double>(), 0.99, 5e-4);
  const auto& state = *optimizer.state().at(param.unsafeGetTensorImpl());
  EXPECT_EQ(dynamic_cast<const torch::optim::AdamParamState&>(state).exp_avg().dtype(), at::kFloat);
}

TEST(Optimizers, RefuseAmsgrad) {
  opkiln::optim::Adam optimizer(std::vector{at::ones(3)},
                                torch::optim::AdamOptions().amsgrad(true));
  EXPECT_THROW(optimizer.step(), c10::Error);
}

}  // namespace
