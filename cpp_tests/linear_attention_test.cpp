#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <opkiln/linear_attention.h>

#include "kernels/linear_attention/cpu/cpu_tier.h"

namespace opkiln::kernels::linear_attention {
namespace {

constexpr int kTokens = 9;
constexpr Sequence kSequence{.length = kTokens, .is_computed = true};

template <class Body>
void for_each_tier(Body body) {
  for (int tier = 0; tier <= static_cast<int>(cpu::best_tier()); ++tier)
    cpu::dispatch_tier(static_cast<cpu::Tier>(tier), body);
}

TEST(LinearAttention, TheConvolutionOfEveryTierMatchesATen) {
  constexpr int kChannels = 21;
  const at::Tensor all = at::randn({3 + kTokens, kChannels});
  const at::Tensor x = all.slice(0, 3);
  const at::Tensor weight = at::randn({kChannels, 4});
  const at::Tensor expected =
      at::silu(at::conv1d(all.t(), weight.unsqueeze(1), {}, 1, "valid", 1, kChannels)).t();
  const auto old_state = [&] { return all.slice(0, 0, 3).unsqueeze(0).clone(); };
  EXPECT_TRUE(causal_conv1d(old_state(), x.unsqueeze(0), weight, {at::zeros({1}, at::kInt)})
                  .allclose(expected, 1e-5, 1e-5));
  for_each_tier([&]<cpu::Tier kTier>() {
    const at::Tensor state = old_state();
    const at::Tensor out = at::empty_like(x);
    convolve<kTier>({.dtype = DType::kFloat32,
                     .channels = kChannels,
                     .width = 4,
                     .x = x.const_data_ptr(),
                     .x_stride = kChannels,
                     .weight = weight.const_data_ptr<float>(),
                     .has_silu = true,
                     .state = state.data_ptr<float>(),
                     .row_stride = kChannels,
                     .out = out.data_ptr()},
                    kSequence, {0, kChannels});
    EXPECT_TRUE(out.allclose(expected, 1e-5, 1e-5));
    EXPECT_TRUE(state[0].equal(x.slice(0, -3)));
  });
}

TEST(LinearAttention, TheDeltaRuleOfEveryTierMatchesATen) {
  constexpr int kDim = 24;
  const std::vector<at::Tensor> qkv = at::randn({3, kTokens, 1, kDim}).div(5).unbind();
  const at::Tensor g = -at::rand({kTokens, 1});
  const at::Tensor beta = at::rand({kTokens, 1});
  const at::Tensor old_state = at::randn({1, 1, kDim, kDim});
  at::Tensor matrix = old_state[0][0].clone();
  const at::Tensor expected = at::empty_like(qkv[2]);
  for (int token = 0; token < kTokens; ++token) {
    const at::Tensor k = qkv[1][token][0];
    matrix *= g[token].exp();
    matrix += beta[token] * at::outer(qkv[2][token][0] - matrix.mv(k), k);
    expected[token][0] = matrix.mv(qkv[0][token][0]);
  }
  const at::Tensor offsets = at::tensor({0, kTokens});
  EXPECT_TRUE(gated_delta_rule(old_state.clone(), qkv[0], qkv[1], qkv[2], g, beta,
                               {at::zeros({1}, at::kInt), offsets}, {.scale = 1})
                  .allclose(expected, 1e-5, 1e-5));
  for_each_tier([&]<cpu::Tier kTier>() {
    const at::Tensor state = old_state.clone();
    const at::Tensor out = at::empty_like(expected);
    const auto heads = [](const at::Tensor& x) {
      return Vectors{static_cast<const char*>(x.const_data_ptr()), kDim * sizeof(float), 0};
    };
    run_head<kTier>({.dtype = DType::kFloat32,
                     .key_heads = 1,
                     .value_heads = 1,
                     .key_dim = kDim,
                     .value_dim = kDim,
                     .q = heads(qkv[0]),
                     .k = heads(qkv[1]),
                     .v = heads(qkv[2]),
                     .g = {g.const_data_ptr(), 1, 0, true},
                     .beta = {beta.const_data_ptr(), 1, 0, true},
                     .scale = 1,
                     .state = state.data_ptr<float>(),
                     .out = out.data_ptr()},
                    kSequence, 0);
    EXPECT_TRUE(out.allclose(expected, 1e-5, 1e-5));
    EXPECT_TRUE(state[0][0].allclose(matrix, 1e-5, 1e-5));
  });
}

}  // namespace
}  // namespace opkiln::kernels::linear_attention
