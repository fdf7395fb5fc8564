#include "ops/attention.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "kernels/attention/attention.h"
#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/kv_cache.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::attention::kMaxCount;
using kernels::attention::kMaxDims;

constexpr Operator kOp{"flash_attention_paged"};

void check_heads(const Tensor& q, const Tensor& k_cache) {
  const c10::SymInt dim = q.sym_size(-1);
  TORCH_SYM_CHECK((dim % 8).sym_eq(0) & dim.sym_ge(8) & dim.sym_le(kMaxDims), kOp,
                  "the head size must be a multiple of 8 up to ", kMaxDims, ", but q has shape ",
                  q.sym_sizes());
  TORCH_SYM_CHECK(k_cache.sym_size(3).sym_eq(dim), kOp,
                  "k_cache must have the head size of q, but their shapes are ",
                  k_cache.sym_sizes(), " and ", q.sym_sizes());
  TORCH_SYM_CHECK(
      k_cache.sym_size(1).sym_ge(1) & k_cache.sym_size(2).sym_ge(1), kOp,
      "k_cache must have a page size and a number of KV heads of at least 1, but has shape ",
      k_cache.sym_sizes());
  TORCH_SYM_CHECK((q.sym_size(-2) % k_cache.sym_size(2)).sym_eq(0), kOp,
                  "q's heads must be a multiple of k_cache's, but they are ", q.sym_size(-2),
                  " and ", k_cache.sym_size(2));
}

void check_indices(const char* name, const Tensor& tensor, const Tensor& q, int64_t rank,
                   const char* layout, const c10::SymInt& length) {
  check_index(kOp, name, tensor);
  check_same_device(kOp, {name, tensor}, {"q", q});
  check_rank(kOp, name, tensor, rank, layout);
  TORCH_SYM_CHECK(tensor.sym_size(0).sym_eq(length), kOp, name, " must be ", layout,
                  ", which begins with ", length, " here, but has shape ", tensor.sym_sizes());
}

void check_sinks(const Tensor& sinks, const Tensor& q) {
  check_same_or_float32(kOp, {"sinks", sinks}, {"q", q});
  check_same_device(kOp, {"sinks", sinks}, {"q", q});
  TORCH_CHECK(have_same_sizes(sinks.sym_sizes(), {q.sym_size(-2)}), kOp,
              "sinks must have one value for each of the ", q.sym_size(-2),
              " heads, but has shape ", sinks.sym_sizes());
}

bool is_float32(double value) { return std::isfinite(static_cast<float>(value)); }

}  // namespace

std::tuple<Tensor, Tensor> flash_attention_paged(
    const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& page_table,
    const Tensor& seq_lens, const std::optional<Tensor>& cu_seqlens_q, std::optional<double> scale,
    bool causal, std::optional<int64_t> window, double softcap, bool batch_invariant,
    std::optional<c10::SymInt> max_queries, int64_t lookahead, const std::optional<Tensor>& gate,
    const std::optional<Tensor>& sinks, const std::optional<Tensor>& k_scale,
    const std::optional<Tensor>& v_scale) {
  const CacheScales scales(k_scale, v_scale);
  const Tensor offsets = cu_seqlens_q.value_or(Tensor());
  const bool is_ragged = offsets.defined();
  check_float(kOp, "q", q);
  check_rank(kOp, "q", q, is_ragged ? 3 : 4,
             is_ragged ? "[tokens, heads, dim] with cu_seqlens_q"
                       : "[batch, q_len, heads, dim] without cu_seqlens_q");
  check_caches(kOp, k_cache, v_cache, {"q", q}, scales);
  check_heads(q, k_cache);
  check_rank(kOp, "seq_lens", seq_lens, 1, "[batch]");
  const c10::SymInt batch = is_ragged ? seq_lens.sym_size(0) : q.sym_size(0);
  check_indices("seq_lens", seq_lens, q, 1, "[batch]", batch);
  check_indices("page_table", page_table, q, 2, "[batch, pages]", batch);
  if (is_ragged) check_indices("cu_seqlens_q", offsets, q, 1, "[batch + 1]", batch + 1);

  TORCH_CHECK(is_float32(scale.value_or(1)), kOp, "scale must be finite, but is ",
              scale.value_or(1));
  TORCH_CHECK(softcap >= 0 && is_float32(softcap), kOp,
              "softcap must be finite and not negative, but is ", softcap);
  TORCH_CHECK(window.value_or(1) > 0, kOp, "window must be positive, but is ", window.value_or(1));
  TORCH_CHECK(causal || !window.has_value(), kOp, "window needs causal=True");
  TORCH_CHECK(lookahead >= 0, kOp, "lookahead must not be negative, but is ", lookahead);
  TORCH_CHECK(causal || lookahead == 0, kOp, "lookahead needs causal=True");
  if (max_queries.has_value()) {
    TORCH_CHECK(is_ragged, kOp, "max_queries needs cu_seqlens_q");
    TORCH_SYM_CHECK(max_queries->sym_ge(0), kOp, "max_queries must not be negative, but is ",
                    *max_queries);
  }
  const bool is_gated = gate.has_value() && gate->defined();
  if (is_gated) check_alike(kOp, {"gate", *gate}, {"q", q});
  const bool has_sinks = sinks.has_value() && sinks->defined();
  if (has_sinks) check_sinks(*sinks, q);
  check_count(kOp, "the number of tokens times heads", q.sym_numel() / q.sym_size(-1));
  check_count(kOp, "the batch size", batch);
  check_count(kOp, "the number of pages", k_cache.sym_size(0));
  check_count(kOp, "the page size", k_cache.sym_size(1));

  Tensor out = at::empty_symint(q.sym_sizes(), q.options());
  Tensor lse = at::empty_symint(q.sym_sizes().slice(0, q.dim() - 1), q.options().dtype(at::kFloat));
  if (!has_work(out)) return {out, lse};

  Tensor queries = q.flatten(0, -3);
  if (queries.stride(2) != 1 || !vectors_of(queries).is_aligned()) {
    queries = queries.clone(at::MemoryFormat::Contiguous);
  }
  const auto limited = [](int64_t count) {
    return static_cast<int>(std::min<int64_t>(count, kMaxCount));
  };
  const int64_t tokens = queries.size(0);
  const int64_t query_limit = max_queries.has_value() ? max_queries->expect_int() : tokens;
  const Tensor sink_logits = has_sinks ? sinks->to(at::kFloat).contiguous() : Tensor();
  run_on(q.device(),
         kernels::attention::Params{
             .dtype = dtype_of(q),
             .batch = limited(seq_lens.size(0)),
             .tokens = limited(tokens),
             .kv_heads = limited(k_cache.size(2)),
             .group = limited(q.size(-2) / k_cache.size(2)),
             .dim = limited(q.size(-1)),
             .q = vectors_of(queries),
             .k = cache_of(k_cache, scales.k),
             .v = cache_of(v_cache, scales.v),
             .pages = limited(k_cache.size(0)),
             .page_size = limited(k_cache.size(1)),
             .page_table = indices_of(page_table),
             .table_row_stride = page_table.stride(0),
             .capacity =
                 k_cache.size(0) == 0 ? 0 : limited(limited(page_table.size(1)) * k_cache.size(1)),
             .lengths = indices_of(seq_lens),
             .offsets = is_ragged ? indices_of(offsets) : kernels::Indices{},
             .queries = limited(is_ragged ? std::min(tokens, query_limit) : q.size(1)),
             .scale = static_cast<float>(scale.value_or(1 / std::sqrt(q.size(-1)))),
             .softcap = static_cast<float>(softcap),
             .window = limited(window.value_or(kMaxCount)),
             .lookahead = limited(causal ? lookahead : kMaxCount),
             .batch_invariant = batch_invariant,
             .sinks = has_sinks ? sink_logits.const_data_ptr<float>() : nullptr,
             .out = out.mutable_data_ptr(),
             .lse = lse.mutable_data_ptr<float>()});
  return {is_gated ? sigmoid_mul(*gate, out) : out, lse};
}

}  // namespace opkiln::ops
