#include "ops/linear_attention.h"

#include <ATen/ops/empty.h>

#include "kernels/linear_attention/linear_attention.h"
#include "ops/backend.h"
#include "ops/kv_cache.h"
#include "ops/mutation.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
namespace net = kernels::linear_attention;

void check_shape(Operator op, Named argument, c10::SymIntArrayRef shape, const char* layout) {
  TORCH_CHECK(have_same_sizes(argument.tensor.sym_sizes(), shape), op, argument.name, " must be ",
              layout, ", which is ", shape, " here, but has shape ", argument.tensor.sym_sizes());
}

// The index tensors of a call, any of which but `slots` may be undefined.
struct Sequences {
  // `input` has a dimension for the tokens if the batch is ragged, and otherwise two.
  void check(Operator op, Named input) const {
    check_rank(op, "slots", slots, 1, "[batch]");
    const c10::SymInt batch = is_ragged() ? slots.sym_size(0) : input.tensor.sym_size(0);
    const auto check_one = [&](Named argument, c10::SymIntArrayRef shape, const char* layout) {
      if (!argument.tensor.defined()) return;
      check_index(op, argument.name, argument.tensor);
      check_same_device(op, argument, input);
      check_shape(op, argument, shape, layout);
    };
    check_one({"slots", slots}, {batch}, "[batch]");
    check_one({"cu_seqlens", offsets}, {batch + 1}, "[batch + 1]");
    check_one({"initial_slots", initial_slots}, {batch}, "[batch]");
    check_one({"checkpoints", checkpoints}, {batch, 2}, "[batch, 2]");
    check_count(op, "the batch size", batch);
    check_count(op, "the number of tokens",
                input.tensor.sym_size(0) * (is_ragged() ? 1 : input.tensor.sym_size(1)));
  }

  bool is_ragged() const { return offsets.defined(); }
  Tensor by_token(const Tensor& tensor) const {
    return is_ragged() ? tensor : tensor.flatten(0, 1);
  }

  net::Batch for_kernels(const Tensor& input, const Tensor& state) const {
    const auto given = [](const Tensor& tensor) {
      return tensor.defined() ? indices_of(tensor) : kernels::Indices{};
    };
    const auto column = [&](int64_t which) {
      return given(checkpoints.defined() ? checkpoints.select(1, which) : checkpoints);
    };
    const auto length = static_cast<int>(input.size(is_ragged() ? 0 : 1));
    const auto batch = static_cast<int>(slots.size(0));
    return {{batch, is_ragged() ? length : batch * length, given(offsets), length},
            static_cast<int>(state.size(0)),
            given(slots),
            given(initial_slots),
            column(0),
            column(1)};
  }

  Tensor slots;
  Tensor offsets;
  Tensor initial_slots;
  Tensor checkpoints;
};

void check_state(Operator op, const Tensor& state, Named input) {
  check_dtype(op, "state", state.scalar_type(), {at::kFloat});
  check_same_device(op, {"state", state}, input);
  check_count(op, "the number of slots", state.sym_size(0));
  TORCH_SYM_CHECK(
      state.sym_stride(-1).sym_eq(1) | state.sym_size(-1).sym_le(1) | state.sym_numel().sym_eq(0),
      op, "state is never copied, so its last stride must be 1, but its strides are ",
      state.sym_strides());
  check_elements_distinct(op, {"state", state});
}

// For a weight or a gate, which may be undefined.
void check_floats(Operator op, Named argument, Named input, c10::SymIntArrayRef shape,
                  const char* layout) {
  if (!argument.tensor.defined()) return;
  check_same_or_float32(op, argument, input);
  check_same_device(op, argument, input);
  check_shape(op, argument, shape, layout);
}

// Keeps alive the inputs as the kernels read them.
class Inputs {
 public:
  explicit Inputs(Tensor state) : state_(std::move(state)) {}

  const Tensor& apart(const Tensor& tensor, bool is_readable = true) {
    const bool is_safe = is_readable && !share_memory(tensor, state_);
    return kept_.emplace_back(is_safe ? tensor : tensor.clone(at::MemoryFormat::Contiguous));
  }
  const float* floats(const Tensor& tensor) {
    if (!tensor.defined()) return nullptr;
    return apart(aligned_dense(tensor.to(at::kFloat))).const_data_ptr<float>();
  }
  kernels::Vectors heads(const Tensor& tensor) {
    return vectors_of(apart(tensor, tensor.stride(2) == 1 && vectors_of(tensor).is_aligned()));
  }
  net::Scalars scalars(const Tensor& tensor) {
    const Tensor& own = apart(tensor);
    return {own.const_data_ptr(), own.stride(0), own.stride(1), own.scalar_type() == at::kFloat};
  }

 private:
  Tensor state_;
  c10::SmallVector<Tensor, 9> kept_;
};

void check_heads(Operator op, const Tensor& q, const Tensor& v) {
  for (const Named heads : {Named{"q", q}, Named{"v", v}}) {
    const c10::SymInt dim = heads.tensor.sym_size(-1);
    TORCH_SYM_CHECK((dim % 8).sym_eq(0) & dim.sym_ge(8) & dim.sym_le(net::kMaxHeadDim), op,
                    "the head size must be a multiple of 8 up to ", net::kMaxHeadDim, ", but ",
                    heads.name, " has shape ", heads.tensor.sym_sizes());
  }
  TORCH_SYM_CHECK(q.sym_size(-2).sym_ge(1), op, "q must have at least one head, but has shape ",
                  q.sym_sizes());
  TORCH_SYM_CHECK((v.sym_size(-2) % q.sym_size(-2)).sym_eq(0), op,
                  "v's heads must be a multiple of q's, but they are ", v.sym_size(-2), " and ",
                  q.sym_size(-2));
  check_count(op, "the number of heads", v.sym_size(-2));
}

// Every head's matrix must be dense, and start at a multiple of 16 bytes.
void check_matrices(Operator op, const Tensor& state) {
  const auto is_aligned = [&](int64_t dim) {
    return (state.sym_stride(dim) % 4).sym_eq(0) | state.sym_size(dim).sym_le(1);
  };
  TORCH_SYM_CHECK((state.sym_stride(2).sym_eq(state.sym_size(3)) & is_aligned(0) & is_aligned(1) &
                   (state.sym_storage_offset() % 4).sym_eq(0)) |
                      state.sym_numel().sym_eq(0),
                  op,
                  "state is never copied, so each head's matrix must be contiguous and start at a "
                  "multiple of 16 bytes, but its strides are ",
                  state.sym_strides(), " and its offset is ", state.sym_storage_offset());
  TORCH_CHECK(!has_work(state) || reinterpret_cast<uintptr_t>(state.const_data_ptr()) % 16 == 0, op,
              "state must start at a multiple of 16 bytes");
}

}  // namespace

Tensor causal_conv1d(const Tensor& state, const Tensor& x, const Tensor& weight,
                     const Tensor& slots, const Optional& cu_seqlens, const Optional& initial_slots,
                     const Optional& checkpoints, const Optional& given_bias,
                     std::string_view activation) {
  const Operator op{"causal_conv1d"};
  const Sequences sequences{slots, cu_seqlens.value_or(Tensor()), initial_slots.value_or(Tensor()),
                            checkpoints.value_or(Tensor())};
  const Tensor bias = given_bias.value_or(Tensor());
  const Named input{"x", x};
  check_float(op, "x", x);
  check_rank(op, "x", x, sequences.is_ragged() ? 2 : 3,
             sequences.is_ragged() ? "[tokens, channels] with cu_seqlens"
                                   : "[batch, length, channels] without cu_seqlens");
  sequences.check(op, input);
  const c10::SymInt channels = x.sym_size(-1);
  check_count(op, "the number of channels", channels);
  check_rank(op, "weight", weight, 2, "[channels, width]");
  const c10::SymInt width = weight.sym_size(1);
  TORCH_SYM_CHECK(width.sym_ge(net::kMinConvWidth) & width.sym_le(net::kMaxConvWidth), op,
                  "the width must be from ", net::kMinConvWidth, " to ", net::kMaxConvWidth,
                  ", but weight has shape ", weight.sym_sizes());
  check_floats(op, {"weight", weight}, input, {channels, width}, "[channels, width]");
  check_floats(op, {"bias", bias}, input, {channels}, "[channels]");
  check_rank(op, "state", state, 3, "[slots, width - 1, channels]");
  check_shape(op, {"state", state}, {state.sym_size(0), width - 1, channels},
              "[slots, width - 1, channels]");
  check_state(op, state, input);
  TORCH_CHECK(activation == "silu" || activation == "none", op,
              R"(activation must be "silu" or "none", but is ")", activation, '"');
  mark_changed(state);

  Tensor out = at::empty_symint(x.sym_sizes(), x.options());
  if (!has_work(out)) return out;
  Inputs inputs(state);
  const Tensor rows = inputs.apart(sequences.by_token(x), x.stride(-1) == 1);
  run_on(x.device(), net::ConvParams{.dtype = dtype_of(x),
                                     .batch = sequences.for_kernels(x, state),
                                     .channels = static_cast<int>(x.size(-1)),
                                     .width = static_cast<int>(weight.size(1)),
                                     .x = rows.const_data_ptr(),
                                     .x_stride = rows.stride(0),
                                     .weight = inputs.floats(weight),
                                     .bias = inputs.floats(bias),
                                     .has_silu = activation == "silu",
                                     .state = state.mutable_data_ptr<float>(),
                                     .slot_stride = state.stride(0),
                                     .row_stride = state.stride(1),
                                     .out = out.mutable_data_ptr()});
  return out;
}

Tensor gated_delta_rule(const Tensor& state, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& g, const Tensor& beta, const Tensor& slots,
                        const Optional& cu_seqlens, const Optional& initial_slots,
                        const Optional& checkpoints, std::optional<double> scale, bool tiled,
                        bool l2_norm, const Optional& given_a, const Optional& given_dt_bias,
                        const Optional& given_z, const Optional& given_norm_weight,
                        double epsilon) {
  const Operator op{"gated_delta_rule"};
  const Sequences sequences{slots, cu_seqlens.value_or(Tensor()), initial_slots.value_or(Tensor()),
                            checkpoints.value_or(Tensor())};
  const Tensor a = given_a.value_or(Tensor());
  const Tensor dt_bias = given_dt_bias.value_or(Tensor());
  const Tensor z = given_z.value_or(Tensor());
  const Tensor norm_weight = given_norm_weight.value_or(Tensor());
  const Named input{"q", q};
  const char* layout = sequences.is_ragged() ? "[tokens, heads, dim] with cu_seqlens"
                                             : "[batch, length, heads, dim] without cu_seqlens";
  check_float(op, "q", q);
  check_rank(op, "q", q, sequences.is_ragged() ? 3 : 4, layout);
  check_alike(op, {"k", k}, input);
  check_rank(op, "v", v, q.dim(), layout);
  check_same_dtype(op, {"v", v}, input);
  check_same_device(op, {"v", v}, input);
  TORCH_CHECK(
      have_same_sizes(v.sym_sizes().slice(0, q.dim() - 2), q.sym_sizes().slice(0, q.dim() - 2)), op,
      "v must have the tokens of q, but their shapes are ", v.sym_sizes(), " and ", q.sym_sizes());
  check_heads(op, q, v);
  sequences.check(op, input);
  const c10::SymInt heads = v.sym_size(-2);
  for (const Named gate : {Named{"g", g}, Named{"beta", beta}})
    check_floats(op, gate, input, v.sym_sizes().slice(0, v.dim() - 1), "v's tokens and heads");
  TORCH_CHECK(a.defined() == dt_bias.defined(), op, "a and dt_bias must come together");
  for (const Named rate : {Named{"a", a}, Named{"dt_bias", dt_bias}})
    check_floats(op, rate, input, {heads}, "[value_heads]");
  TORCH_CHECK(z.defined() == norm_weight.defined(), op, "z and norm_weight must come together");
  if (z.defined()) check_alike(op, {"z", z}, {"v", v});
  check_floats(op, {"norm_weight", norm_weight}, input, {v.sym_size(-1)}, "[value_dim]");
  constexpr const char* kStateLayout = "[slots, value_heads, value_dim, key_dim]";
  check_rank(op, "state", state, 4, kStateLayout);
  check_shape(op, {"state", state}, {state.sym_size(0), heads, v.sym_size(-1), q.sym_size(-1)},
              kStateLayout);
  check_state(op, state, input);
  check_matrices(op, state);
  TORCH_CHECK(std::isfinite(static_cast<float>(scale.value_or(1))), op,
              "scale must be finite, but is ", scale.value_or(1));
  check_not_negative(op, "epsilon", epsilon);
  mark_changed(state);

  Tensor out = at::empty_symint(v.sym_sizes(), v.options());
  if (!has_work(out)) return out;
  Inputs inputs(state);
  run_on(
      q.device(),
      net::DeltaParams{.dtype = dtype_of(q),
                       .batch = sequences.for_kernels(q, state),
                       .key_heads = static_cast<int>(q.size(-2)),
                       .value_heads = static_cast<int>(v.size(-2)),
                       .key_dim = static_cast<int>(q.size(-1)),
                       .value_dim = static_cast<int>(v.size(-1)),
                       .is_tiled = tiled,
                       .q = inputs.heads(sequences.by_token(q)),
                       .k = inputs.heads(sequences.by_token(k)),
                       .v = inputs.heads(sequences.by_token(v)),
                       .g = inputs.scalars(sequences.by_token(g)),
                       .beta = inputs.scalars(sequences.by_token(beta)),
                       .a = inputs.floats(a),
                       .dt_bias = inputs.floats(dt_bias),
                       .normalizes = l2_norm,
                       .scale = static_cast<float>(scale.value_or(1 / std::sqrt(q.size(-1)))),
                       .norm_weight = inputs.floats(norm_weight),
                       .z = z.defined() ? inputs.heads(sequences.by_token(z)) : kernels::Vectors{},
                       .epsilon = static_cast<float>(epsilon),
                       .state = state.mutable_data_ptr<float>(),
                       .slot_stride = state.stride(0),
                       .head_stride = state.stride(1),
                       .out = out.mutable_data_ptr()});
  return out;
}

}  // namespace opkiln::ops
