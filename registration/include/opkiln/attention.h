// Attention over a paged cache, for inference. docs/attention.md has the rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/export.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace opkiln {

// Returns the result and its log-sum-exp. `q` is [batch, q_len, heads, dim], or [tokens, heads,
// dim] with `cu_seqlens_q`. The caches are [pages, page_size, kv_heads, dim]. On the CPU they
// may be float8_e4m3fn, and then hold each key and value over its scale.
OPKILN_API std::tuple<at::Tensor, at::Tensor> flash_attention_paged(
    const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache,
    const at::Tensor& page_table, const at::Tensor& seq_lens,
    const std::optional<at::Tensor>& cu_seqlens_q = std::nullopt,
    std::optional<double> scale = std::nullopt, bool causal = true,
    std::optional<int64_t> window = std::nullopt, double softcap = 0, bool batch_invariant = false,
    std::optional<c10::SymInt> max_queries = std::nullopt, int64_t lookahead = 0,
    const std::optional<at::Tensor>& gate = std::nullopt,
    const std::optional<at::Tensor>& sinks = std::nullopt,
    const std::optional<at::Tensor>& k_scale = std::nullopt,
    const std::optional<at::Tensor>& v_scale = std::nullopt);

// A slot is page * page_size + offset. One that the caches lack is skipped.
OPKILN_API void kv_cache_write(const at::Tensor& k_cache, const at::Tensor& v_cache,
                               const at::Tensor& k, const at::Tensor& v, const at::Tensor& slots,
                               const std::optional<at::Tensor>& k_scale = std::nullopt,
                               const std::optional<at::Tensor>& v_scale = std::nullopt);

// The same for one buffer that holds both, whose axes `layout` names, such as "P2NHD".
OPKILN_API void kv_cache_write_combined(const at::Tensor& kv_cache, const at::Tensor& k,
                                        const at::Tensor& v, const at::Tensor& slots,
                                        std::string_view layout,
                                        const std::optional<at::Tensor>& k_scale = std::nullopt,
                                        const std::optional<at::Tensor>& v_scale = std::nullopt);

}  // namespace opkiln
