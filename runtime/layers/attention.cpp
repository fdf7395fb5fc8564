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

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

NormedLinear load_qkv(Loader& loader, const llm::Config& config, const Rope& rope, int layer) {
  if (config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    loader.settings.refuse(" has heads of size ", config.head_dim,
                           "; opkiln runs even sizes up to ", kMaxHeadDim);
  }
  if (config.heads % config.kv_heads != 0)
    loader.settings.refuse(" has ", config.heads, " heads on ", config.kv_heads, " KV heads");
  const std::string stored = stored_name(layer, "attn_");
  const RmsNorm norm = load_norm(loader, layer, "attn_norm", config.width, config.epsilon);
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.kv_heads * config.head_dim;
  const std::array<std::pair<const char*, int64_t>, 3> parts{
      {{"q", queries}, {"k", keys}, {"v", keys}}};

  std::vector<Matrix> matrices;
  if (loader.settings.has_tensor(stored + "qkv.weight")) {
    matrices.emplace_back(loader, stored + "qkv", queries + 2 * keys, config.width);
  } else {
    for (const auto& [letter, rows] : parts)
      matrices.emplace_back(loader, stored + letter, rows, config.width);
  }
  std::vector<Product> products;
  for (auto first = matrices.begin(); first != matrices.end();) {
    const auto end =
        std::find_if_not(first, matrices.end(), [&](const Matrix& m) { return m.joins(*first); });
    products.emplace_back(loader, weight_name(layer, join("qkv.products.", products.size())),
                          std::vector(first, end));
    first = end;
  }

  // An adapter may name Q, K and V apart, however the file holds them.
  const LoraSite lora(loader, matrices);
  LoraTarget target = loader.lora_targets.at(matrices[0].weight.name);
  for (const auto& [letter, rows] : parts) {
    target.rows = rows;
    target.permuted_head = rope.is_interleaved && *letter != 'v' ? config.head_dim : 0;
    loader.lora_targets[stored + letter + ".weight"] = target;
    target.first_row += rows;
  }
  return {norm, std::move(products), lora};
}

}  // namespace

Attention::Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
                     const AttentionOptions& options)
    : heads_(config.heads),
      kv_heads_(config.kv_heads),
      head_dim_(config.head_dim),
      rope_(rope),
      window_(options.window),
      qkv_(load_qkv(loader, config, rope, layer)),
      output_(loader, weight_name(layer, "output"),
              {loader, stored_name(layer, "attn_output"), config.width, heads_ * head_dim_}) {
  if (options.has_head_norms) {
    q_norm_ = load_norm(loader, layer, "attn_q_norm", head_dim_, config.epsilon);
    k_norm_ = load_norm(loader, layer, "attn_k_norm", head_dim_, config.epsilon);
  }
}

CacheShape Attention::cache_shape() const {
  return {kv_heads_, (head_dim_ + kHeadStep - 1) / kHeadStep * kHeadStep};
}

Tensor Attention::operator()(const Pass& pass, const Tensor& stream, const Tensor& keys,
                             const Tensor& values) const {
  const Batch& batch = pass.batch;
  const Tensor all = qkv_(pass, stream);
  std::vector<Tensor> qkv = all.view_symint({all.sym_size(0), heads_ + 2 * kv_heads_, head_dim_})
                                .split_with_sizes({heads_, kv_heads_, kv_heads_}, 1);
  Tensor q_norm = q_norm_.weight ? pass[q_norm_.weight] : Tensor();
  Tensor k_norm = k_norm_.weight ? pass[k_norm_.weight] : Tensor();
  const int64_t padding = cache_shape().head_dim - head_dim_;
  if (padding > 0) {
    // The zeros must not count in a norm.
    if (q_norm.defined()) qkv = {q_norm_(pass, qkv[0]), k_norm_(pass, qkv[1]), qkv[2]};
    q_norm = k_norm = Tensor();
    for (Tensor& part : qkv) part = at::constant_pad_nd(part, {0, padding});
  }

  Tensor q = rope_kv_cache_write(keys, values, qkv[0], qkv[1], qkv[2], batch.slots, batch.positions,
                                 pass[rope_.frequencies], rope_.is_interleaved, if_defined(q_norm),
                                 if_defined(k_norm), q_norm_.epsilon);
  std::optional<Tensor> cu_seqlens_q;
  if (batch.cu_seqlens_q.defined()) {
    cu_seqlens_q = batch.cu_seqlens_q;
  } else {
    q = q.view_symint({batch.lengths.sym_size(0), -1, heads_, head_dim_ + padding});
  }
  Tensor x = std::get<0>(flash_attention_paged(
      q, keys, values, batch.page_table, batch.lengths, cu_seqlens_q,
      rope_.scale * rope_.scale / std::sqrt(head_dim_), /*causal=*/true, window_, /*softcap=*/0,
      /*batch_invariant=*/false, batch.max_queries));
  if (padding > 0) x = x.narrow(-1, 0, head_dim_);
  return output_(pass, x.reshape_symint({stream.sym_size(0), heads_ * head_dim_}), stream);
}

}  // namespace opkiln::runtime
