#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace opkiln::ops {

std::tuple<at::Tensor, at::Tensor> flash_attention_paged(
    const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache,
    const at::Tensor& page_table, const at::Tensor& seq_lens,
    const std::optional<at::Tensor>& cu_seqlens_q, std::optional<double> scale, bool causal,
    std::optional<int64_t> window, double softcap, bool batch_invariant,
    std::optional<c10::SymInt> max_queries, int64_t lookahead,
    const std::optional<at::Tensor>& gate, const std::optional<at::Tensor>& sinks,
    const std::optional<at::Tensor>& k_scale, const std::optional<at::Tensor>& v_scale);

void kv_cache_write(const at::Tensor& k_cache, const at::Tensor& v_cache, const at::Tensor& k,
                    const at::Tensor& v, const at::Tensor& slots,
                    const std::optional<at::Tensor>& k_scale,
                    const std::optional<at::Tensor>& v_scale);
void kv_cache_write_combined(const at::Tensor& kv_cache, const at::Tensor& k, const at::Tensor& v,
                             const at::Tensor& slots, std::string_view layout,
                             const std::optional<at::Tensor>& k_scale,
                             const std::optional<at::Tensor>& v_scale);

}  // namespace opkiln::ops
