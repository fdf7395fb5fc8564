// Schemas and public functions of the attention operators, which have no derivatives.

#include "ops/attention.h"

#include <opkiln/attention.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/in_place.h"
#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using registration::call;

std::tuple<Tensor, Tensor> flash_attention_paged(
    const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& page_table,
    const Tensor& seq_lens, const std::optional<Tensor>& cu_seqlens_q, std::optional<double> scale,
    bool causal, std::optional<int64_t> window, double softcap, bool batch_invariant,
    std::optional<c10::SymInt> max_queries, int64_t lookahead, const std::optional<Tensor>& gate,
    const std::optional<Tensor>& sinks, const std::optional<Tensor>& k_scale,
    const std::optional<Tensor>& v_scale) {
  return call<ops::flash_attention_paged>("opkiln::flash_attention_paged", q, k_cache, v_cache,
                                          page_table, seq_lens, cu_seqlens_q, scale, causal, window,
                                          softcap, batch_invariant, std::move(max_queries),
                                          lookahead, gate, sinks, k_scale, v_scale);
}

void kv_cache_write(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
                    const Tensor& slots, const std::optional<Tensor>& k_scale,
                    const std::optional<Tensor>& v_scale) {
  call<ops::kv_cache_write>("opkiln::kv_cache_write", k_cache, v_cache, k, v, slots, k_scale,
                            v_scale);
}

void kv_cache_write_combined(const Tensor& kv_cache, const Tensor& k, const Tensor& v,
                             const Tensor& slots, std::string_view layout,
                             const std::optional<Tensor>& k_scale,
                             const std::optional<Tensor>& v_scale) {
  call<ops::kv_cache_write_combined>("opkiln::kv_cache_write.combined", kv_cache, k, v, slots,
                                     layout, k_scale, v_scale);
}

void registration::register_attention(torch::Library& library) {
  using torch::autograd::autogradNotImplementedFallback;
  define<ops::flash_attention_paged>(
      library,
      "flash_attention_paged(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, "
      "Tensor seq_lens, Tensor? cu_seqlens_q=None, *, float? scale=None, bool causal=True, "
      "int? window=None, float softcap=0., bool batch_invariant=False, SymInt? max_queries=None, "
      "int lookahead=0, Tensor? gate=None, Tensor? sinks=None, Tensor? k_scale=None, Tensor? "
      "v_scale=None) -> (Tensor out, Tensor lse)",
      autogradNotImplementedFallback());
  define_in_place<ops::kv_cache_write>(
      library,
      "kv_cache_write(Tensor(a!) k_cache, Tensor(b!) v_cache, "
      "Tensor k, Tensor v, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None) -> ()");
  define_in_place<ops::kv_cache_write_combined>(
      library,
      "kv_cache_write.combined(Tensor(a!) kv_cache, Tensor k, Tensor v, Tensor slots, str layout, "
      "Tensor? k_scale=None, Tensor? v_scale=None) -> ()");
}

}  // namespace opkiln
