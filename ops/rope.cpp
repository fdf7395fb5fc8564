#include "ops/rope.h"

#include <ATen/ops/empty.h>

#include "kernels/rope/rope.h"
#include "ops/backend.h"
#include "ops/kv_cache.h"
#include "ops/mutation.h"
#include "ops/rms_norm.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

// A token's angles must fit in shared memory, and its elements be counted by an int.
constexpr int64_t kMaxHeadSize = 4096;
constexpr int64_t kMaxHeads = 65536;

void check_heads(Operator op, Named heads) {
  const Tensor& x = heads.tensor;
  // A guard on a symbolic size would narrow the range of an exported program.
  TORCH_CHECK(x.sym_size(-1).maybe_as_int().value_or(0) <= kMaxHeadSize &&
                  x.sym_size(-2).maybe_as_int().value_or(0) <= kMaxHeads,
              op, heads.name, " must have at most ", kMaxHeads, " heads of at most ", kMaxHeadSize,
              " values, but has shape ", x.sym_sizes());
}

void check_rotation(Operator op, Named heads, const Tensor& positions, const Tensor& frequencies) {
  const Tensor& x = heads.tensor;
  check_float_or_double(op, heads.name, x.scalar_type());
  check_index(op, "positions", positions);
  check_same_device(op, {"positions", positions}, heads);
  TORCH_CHECK(
      x.dim() >= 2 && have_same_sizes(x.sym_sizes().slice(0, x.dim() - 2), positions.sym_sizes()),
      op, heads.name, " must have the shape of positions (", positions.sym_sizes(),
      ") followed by heads and dim, but has ", x.sym_sizes());
  check_heads(op, heads);
  const c10::SymInt dim = x.sym_size(-1);
  TORCH_SYM_CHECK((dim % 2).sym_eq(0), op, "the head size must be even, but is ", dim);
  check_dtype(op, "frequencies", frequencies.scalar_type(), {at::kFloat, at::kDouble});
  check_same_device(op, {"frequencies", frequencies}, heads);
  check_rank(op, "frequencies", frequencies, 1, "[pairs]");
  TORCH_SYM_CHECK((frequencies.sym_size(0) * 2).sym_le(dim), op, "frequencies must have at most ",
                  dim / 2, " values, one for each pair of a head, but has ",
                  frequencies.sym_size(0));
}

// What a launch reads. It owns any copies that its params point into.
struct Rotation {
  Rotation(const Tensor& out, const Tensor& heads, const Tensor& positions,
           const Tensor& frequencies, bool interleaved,
           const kernels::kv_cache::CacheWrite& write = {})
      : kept{heads, positions.reshape(-1), frequencies.contiguous()},
        params{.dtype = dtype_of(out),
               .tokens = heads.size(0),
               .heads = static_cast<int>(heads.size(1)),
               .dim = static_cast<int>(heads.size(2)),
               .pairs = static_cast<int>(frequencies.size(0)),
               .is_interleaved = interleaved,
               .frequencies = kept[2].const_data_ptr(),
               .has_float64_frequencies = frequencies.scalar_type() == at::kDouble,
               .positions = indices_of(kept[1]),
               .q = vectors_of(heads),
               .out = out.mutable_data_ptr(),
               .write = write} {}

  std::array<Tensor, 3> kept;
  kernels::rope::Params params;
};

}  // namespace

Tensor rope(const Tensor& input, const Tensor& positions, const Tensor& frequencies,
            bool interleaved) {
  check_rotation({"rope"}, {"input", input}, positions, frequencies);
  Tensor out = at::empty_symint(input.sym_sizes(), input.options());
  if (has_work(out))
    run_on(out.device(),
           Rotation(out, readable_heads(input), positions, frequencies, interleaved).params);
  return out;
}

Tensor rope_kv_cache_write(const Tensor& k_cache, const Tensor& v_cache, const Tensor& q,
                           const Tensor& k, const Tensor& v, const Tensor& slots,
                           const Tensor& positions, const Tensor& frequencies, bool interleaved,
                           const std::optional<Tensor>& q_norm, const std::optional<Tensor>& k_norm,
                           double epsilon, const std::optional<Tensor>& k_scale,
                           const std::optional<Tensor>& v_scale, bool normalize_v) {
  const CacheScales scales(k_scale, v_scale);
  const Operator op{"rope_kv_cache_write"};
  check_write(op, k_cache, v_cache, k, v, slots, scales);
  check_rotation(op, {"q", q}, positions, frequencies);
  check_same_dtype(op, {"q", q}, {"k", k});
  check_same_device(op, {"q", q}, {"k", k});
  check_same_shape(op, {"positions", positions}, {"slots", slots});
  check_heads(op, {"k", k});
  TORCH_SYM_CHECK(q.sym_size(-1).sym_eq(k.sym_size(-1)), op, "q must have the head size of k (",
                  k.sym_size(-1), "), but has ", q.sym_size(-1));
  const Tensor q_weight = q_norm.value_or(Tensor());
  const Tensor k_weight = k_norm.value_or(Tensor());
  TORCH_CHECK(q_weight.defined() == k_weight.defined(), op, "q_norm and k_norm must come together");
  TORCH_CHECK(q_weight.defined() || !normalize_v, op, "normalize_v needs q_norm and k_norm");
  check_norm_settings(op, {"q", q}, {"q_norm", q_weight}, epsilon);
  check_norm_settings(op, {"k", k}, {"k_norm", k_weight}, epsilon);
  mark_changed(k_cache);
  mark_changed(v_cache);

  Tensor out = at::empty_symint(q.sym_sizes(), q.options());
  if (!has_work(out) && !has_work(k)) return out;
  if (is_float8(k_cache) && !q.is_cuda() && !q_weight.defined()) {
    out = ops::rope(q, positions, frequencies, interleaved);
    write_checked(k_cache, v_cache, ops::rope(k, positions, frequencies, interleaved), v, slots,
                  scales);
    return out;
  }
  const PreparedWrite write(k_cache, v_cache, k, v, slots, scales);
  Rotation rotation(out, readable_heads(q, {k_cache, v_cache}), positions, frequencies, interleaved,
                    write.params);
  std::array<Tensor, 2> weights;
  if (q_weight.defined()) {
    if (!q.is_cuda() || q_weight.dtype() != k_weight.dtype() || !rotation.params.can_normalize()) {
      return ops::rope_kv_cache_write(
          k_cache, v_cache, ops::rms_norm(q, q_weight, epsilon),
          ops::rms_norm(k, k_weight, epsilon), normalize_v ? ops::rms_norm(v, {}, epsilon) : v,
          slots, positions, frequencies, interleaved, {}, {}, epsilon, k_scale, v_scale, false);
    }
    weights = {aligned_dense(q_weight), aligned_dense(k_weight)};
    rotation.params.q_norm = weights[0].const_data_ptr();
    rotation.params.k_norm = weights[1].const_data_ptr();
    rotation.params.has_float32_norms = q_weight.scalar_type() == at::kFloat;
    rotation.params.normalizes_values = normalize_v;
    rotation.params.epsilon = static_cast<float>(epsilon);
  }
  run_on(out.device(), rotation.params);
  return out;
}

}  // namespace opkiln::ops
