// The public C++ API, with no Python in the process.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>
#include <opkiln/opkiln.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/cuda.h>

namespace {

using at::Tensor;

class Api : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override {
    if (GetParam() == at::kCUDA && !(opkiln::has_cuda() && torch::cuda::is_available())) {
      GTEST_SKIP() << "needs a GPU";
    }
  }
  static at::TensorOptions on_device() { return at::device(GetParam()); }
};

Tensor slope(const Tensor& y, const Tensor& x) {
  return torch::autograd::grad({y.sum()}, {x}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
}

TEST_P(Api, DifferentiatesTwice) {
  const Tensor x = at::linspace(-4, 4, 100, on_device().dtype(at::kDouble)).requires_grad_();
  const Tensor ours =
      opkiln::vector_mul(opkiln::gelu_forward(x, "tanh"),
                         opkiln::vector_add(opkiln::sigmoid_forward(x), opkiln::relu_forward(x)));
  const Tensor theirs = at::gelu(x, "tanh") * (x.sigmoid() + x.relu());
  EXPECT_TRUE(ours.allclose(theirs));
  EXPECT_TRUE(slope(ours, x).allclose(slope(theirs, x)));
  EXPECT_TRUE(slope(slope(ours, x), x).allclose(slope(slope(theirs, x), x)));
}

TEST_P(Api, TakesNumbersAndTensorsAsSettings) {
  const Tensor logits = at::randn({5, 3000}, on_device());
  const Tensor best = logits.argmax(1);
  const Tensor ks = at::arange(1, 6, on_device().dtype(at::kLong));
  EXPECT_TRUE(std::get<0>(opkiln::sample(logits, 0)).equal(best));
  EXPECT_TRUE(
      std::get<0>(opkiln::sample_seeded(logits, ks, 7, 0.8, std::nullopt, 1e-6)).equal(best));
  EXPECT_TRUE(opkiln::top_k_sampling_from_probs(logits.exp(), 1).equal(best));
  EXPECT_TRUE(opkiln::top_p_sampling_from_probs(logits.exp(), 0.0).equal(best));
  EXPECT_TRUE(opkiln::filter_logits(logits, {}, ks).isfinite().sum(1).equal(ks));
}

TEST_P(Api, MultipliesAndDifferentiates) {
  const Tensor a = at::randn({2, 30, 20}, on_device()).requires_grad_();
  const Tensor b = at::randn({2, 20, 10}, on_device());
  const Tensor product = opkiln::batched_matmul(a, b);
  EXPECT_TRUE(product.allclose(a.bmm(b), 0, 1e-5));
  EXPECT_TRUE(opkiln::matmul(a[1], b[1]).allclose(product[1], 0, 1e-5));
  EXPECT_TRUE(slope(product, a).allclose(slope(a.bmm(b), a), 0, 1e-5));
}

TEST_P(Api, NamesABadArgument) {
  try {
    opkiln::sample(at::zeros({2, 9}, on_device()), 1.0, /*top_k=*/0.9);
    FAIL() << "a fractional top_k was accepted";
  } catch (const c10::Error& error) {
    EXPECT_EQ(error.msg(), "opkiln::sample: top_k must be int32 or int64, but is float32");
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Api, testing::Values(at::kCPU));
INSTANTIATE_TEST_SUITE_P(Cuda, Api, testing::Values(at::kCUDA));

TEST(Generator, RepeatsItsDraws) {
  const auto draw = [](uint64_t seed) {
    return opkiln::top_p_sampling_from_probs(at::zeros({64, 100}) + 1, 0.9,
                                             at::detail::createCPUGenerator(seed));
  };
  EXPECT_TRUE(draw(1).equal(draw(1)));
  EXPECT_FALSE(draw(1).equal(draw(2)));
}

}  // namespace
