#include "runtime/layers/attention.h"

#include <ATen/ops/constant_pad_nd.h>
#include <opkiln/attention.h>
#include <opkiln/rope.h>

#include <cmath>

namespace opkiln::runtime {
namespace {

using at::Tensor;

// The attention operator takes head sizes that are multiples of this. Others are padded with zeros.
constexpr int64_t kHeadStep = 8;
constexpr int64_t kMaxHeadDim = 256;

NormedLinear load_qkv(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
                      bool has_gate) {
  if (config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    loader.settings.refuse(" has heads of size ", config.head_dim,
                           "; opkiln runs even sizes up to ", kMaxHeadDim);
  }
  if (config.heads % config.kv_heads != 0)
    loader.settings.refuse(" has ", config.heads, " heads on ", config.kv_heads, " KV heads");
  const std::string stored = stored_name(layer, "attn_");
  const RmsNorm norm = load_norm(loader, layer, "attn_norm", config.width, config.epsilon);
  const int64_t keys = config.kv_heads * config.head_dim;
  const HeadOrder rotated =
      rope.is_interleaved ? HeadOrder{.outer = 2, .inner = config.head_dim / 2} : HeadOrder();
  const std::vector<MatrixPart> parts{
      {stored + "q", config.heads * config.head_dim * (1 + has_gate), rotated},
      {stored + "k", keys, rotated},
      {stored + "v", keys}};
  return {loader, norm, weight_name(layer, "qkv"),
          load_parts(loader, stored + "qkv", parts, config.width), parts};
}

}  // namespace

Attention::Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
                     const AttentionOptions& options)
    : heads_(config.heads),
      kv_heads_(config.kv_heads),
      head_dim_(config.head_dim),
      padding_((kHeadStep - head_dim_ % kHeadStep) % kHeadStep),
      rope_(rope),
      options_(options),
      qkv_(load_qkv(loader, config, rope, layer, options.has_output_gate)),
      output_(loader, weight_name(layer, "output"),
              {loader, stored_name(layer, "attn_output"), config.width, heads_ * head_dim_}),
      cache_(loader.cache({kv_heads_, head_dim_ + padding_})) {
  if (options.has_head_norms) {
    q_norm_ = load_norm(loader, layer, "attn_q_norm", head_dim_, config.epsilon);
    k_norm_ = load_norm(loader, layer, "attn_k_norm", head_dim_, config.epsilon);
  }
  if (options.has_sinks) {
    sinks_ = loader.floats(weight_name(layer, "attn_sinks"),
                           stored_name(layer, "attn_sinks.weight"), {heads_});
  }
}

Tensor Attention::operator()(const Pass& pass, const Tensor& stream) const {
  const Batch& batch = pass.batch;
  const Tensor& keys = pass.keys(cache_);
  const Tensor& values = pass.values(cache_);
  const Tensor all = qkv_(pass, stream);
  const int64_t q_heads = heads_ * (1 + options_.has_output_gate);
  std::vector<Tensor> qkv = all.view_symint({all.sym_size(0), q_heads + 2 * kv_heads_, head_dim_})
                                .split_with_sizes({q_heads, kv_heads_, kv_heads_}, 1);
  if (options_.has_output_gate) {
    qkv.push_back(qkv[0].slice(1, 1, q_heads, 2));
    qkv[0] = qkv[0].slice(1, 0, q_heads, 2);
  }
  Tensor q_norm = q_norm_.weight ? pass[q_norm_.weight] : Tensor();
  Tensor k_norm = k_norm_.weight ? pass[k_norm_.weight] : Tensor();
  if (padding_ > 0) {
    // The zeros must not count in a norm.
    if (q_norm.defined()) {
      qkv[0] = q_norm_(pass, qkv[0]);
      qkv[1] = k_norm_(pass, qkv[1]);
    }
    q_norm = k_norm = Tensor();
    for (Tensor& part : qkv) part = at::constant_pad_nd(part, {0, padding_});
  }

  Tensor q = rope_kv_cache_write(keys, values, qkv[0], qkv[1], qkv[2], batch.slots, batch.positions,
                                 pass[rope_.frequencies], rope_.is_interleaved, if_defined(q_norm),
                                 if_defined(k_norm), q_norm_.epsilon);
  Tensor gate = options_.has_output_gate ? qkv[3] : Tensor();
  if (!batch.cu_seqlens_q.defined()) {
    q = q.view_symint({batch.lengths.sym_size(0), -1, heads_, head_dim_ + padding_});
    if (gate.defined()) gate = gate.view_symint(q.sym_sizes());
  }
  Tensor x = std::get<0>(flash_attention_paged(
      q, keys, values, batch.page_table, batch.lengths, if_defined(batch.cu_seqlens_q),
      rope_.scale * rope_.scale / std::sqrt(head_dim_), /*causal=*/true, options_.window,
      /*softcap=*/0,
      /*batch_invariant=*/false, batch.max_queries, /*lookahead=*/0, if_defined(gate),
      if_defined(sinks_ ? pass[sinks_] : Tensor())));
  if (padding_ > 0) x = x.narrow(-1, 0, head_dim_);
  return output_(pass, x.reshape_symint({stream.sym_size(0), heads_ * head_dim_}), stream);
}

}  // namespace opkiln::runtime
