#include "ops/lora.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "kernels/lora/lora.h"
#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::lora::kMaxAdapters;

constexpr Operator kLoraAdd{"lora_add"};
constexpr int64_t kMaxLoraRank = 1 << 20;

struct LoraCall {
  const Tensor& y;
  const Tensor& x;
  at::TensorList a;
  at::TensorList b;
  Tensor ids;
  Tensor norm_weight;
  double epsilon;
  bool gated;
};

void check_call(const LoraCall& call) {
  const auto& [y, x, a, b, ids, norm_weight, epsilon, gated] = call;
  const Operator op = kLoraAdd;
  check_float(op, "y", y);
  check_rank(op, "y", y, 2, "[tokens, rows]");
  const auto check_matrix = [&](Named matrix, const char* layout) {
    check_same_device(op, matrix, {"y", call.y});
    check_same_dtype(op, matrix, {"y", call.y});
    check_rank(op, matrix.name, matrix.tensor, 2, layout);
  };
  check_matrix({"x", x}, "[tokens, columns]");
  TORCH_SYM_CHECK(x.sym_size(0).sym_eq(y.sym_size(0)), op, "x must have the ", y.sym_size(0),
                  " tokens of y, but has shape ", x.sym_sizes());
  TORCH_CHECK(!a.empty() && a.size() <= kMaxAdapters && a.size() == b.size(), op,
              "a and b must both have from 1 to ", kMaxAdapters, " adapters, but have ", a.size(),
              " and ", b.size());
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    check_matrix({{"a", i}, a[i]}, "[rank, columns]");
    check_matrix({{"b", i}, b[i]}, "[rows, rank]");
    const c10::SymInt rank = a[i].sym_size(0);
    TORCH_SYM_CHECK(rank.sym_le(kMaxLoraRank), op, "a rank must be at most 2^20, but is ", rank);
    TORCH_CHECK(have_same_sizes(a[i].sym_sizes(), {rank, x.sym_size(1)}) &&
                    have_same_sizes(b[i].sym_sizes(), {y.sym_size(1), rank}),
                op, Label("a", i), " and ", Label("b", i), " must be [rank, ", x.sym_size(1),
                "] and [", y.sym_size(1), ", rank], but have shapes ", a[i].sym_sizes(), " and ",
                b[i].sym_sizes());
  }
  if (ids.defined()) {
    check_index(op, "ids", ids);
    check_same_device(op, {"ids", ids}, {"y", y});
    TORCH_CHECK(have_same_sizes(ids.sym_sizes(), {y.sym_size(0)}), op, "ids must have shape [",
                y.sym_size(0), "], but has ", ids.sym_sizes());
  }
  check_norm_settings(op, {"x", x}, {"norm_weight", norm_weight}, epsilon);
  if (gated) {
    TORCH_SYM_CHECK((y.sym_size(1) % 2).sym_eq(0), op,
                    "y must have gate and up in turn, but has shape ", y.sym_sizes());
  }
}

// ATen's BLAS, on the tokens of each adapter.
void add_on_cpu(const Tensor& out, const LoraCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto wide = [](const Tensor& tensor) { return aligned_dense(tensor.to(at::kFloat)); };
  Tensor x = wide(call.x);
  if (call.norm_weight.defined()) x = ops::rms_norm(x, wide(call.norm_weight), call.epsilon);
  const auto update = [&](const Tensor& tokens, size_t i) {
    return tokens.mm(wide(call.a[i]).t()).mm(wide(call.b[i].t()));
  };

  Tensor sums;
  if (!call.ids.defined()) {
    sums = update(x, 0).add_(call.y);
  } else {
    sums = at::empty(call.y.sizes(), x.options()).copy_(call.y);
    for (int64_t i = 0; i < std::ssize(call.a); ++i) {
      const Tensor users = call.ids.eq(i).nonzero().flatten();
      if (users.numel() > 0) sums.index_add_(0, users, update(x.index_select(0, users), i));
    }
    sums.masked_fill_(call.ids.lt(-1).logical_or(call.ids.ge(std::ssize(call.a))).unsqueeze(1),
                      NAN);
  }
  out.copy_(call.gated ? apply_gate(sums.slice(1, 0, {}, 2), sums.slice(1, 1, {}, 2),
                                    kernels::math::Activation::kSilu)
                       : sums);
}

void add_on_gpu([[maybe_unused]] const Tensor& out, [[maybe_unused]] const LoraCall& call) {
#if OPKILN_WITH_CUDA
  const c10::cuda::CUDAGuard guard(out.device());
  c10::SmallVector<Tensor, 5> kept;
  const auto data_of = [&](const Tensor& tensor) {
    return tensor.defined() ? kept.emplace_back(aligned_dense(tensor)).const_data_ptr() : nullptr;
  };
  kernels::lora::Params params{
      .dtype = dtype_of(out),
      .tokens = out.size(0),
      .columns = call.x.size(1),
      .rows = call.y.size(1),
      .y = data_of(call.y),
      .x = data_of(call.x),
      .adapters = static_cast<int>(call.a.size()),
      .ids = call.ids.defined() ? indices_of(call.ids) : kernels::Indices{},
      .norm_weight = data_of(call.norm_weight),
      .has_float32_norm =
          call.norm_weight.defined() && call.norm_weight.scalar_type() == at::kFloat,
      .epsilon = static_cast<float>(call.epsilon),
      .is_gated = call.gated,
      .out = out.mutable_data_ptr()};
  for (int i = 0; i < params.adapters; ++i) {
    const Tensor b = call.b[i].t();
    params.factors[i] = {data_of(call.a[i]),
                         data_of(params.rows % 2 == 0 ? b : at::constant_pad_nd(b, {0, 1})),
                         static_cast<int>(call.a[i].size(0))};
    params.max_rank = std::max(params.max_rank, params.factors[i].rank);
  }
  run_on_current_gpu(params);
#endif
}

}  // namespace

Tensor lora_add(const Tensor& y, const Tensor& x, at::TensorList a, at::TensorList b,
                const std::optional<Tensor>& ids, const std::optional<Tensor>& norm_weight,
                double epsilon, bool gated) {
  const LoraCall call{y,       x,    a, b, ids.value_or(Tensor()), norm_weight.value_or(Tensor()),
                      epsilon, gated};
  check_call(call);
  Tensor out = at::empty_symint({y.sym_size(0), y.sym_size(1) / (gated ? 2 : 1)}, y.options());
  if (has_work(out)) (out.is_cuda() ? add_on_gpu : add_on_cpu)(out, call);
  return out;
}

}  // namespace opkiln::ops
