#include "runtime/layers/attention.h"

#include <ATen/ops/constant_pad_nd.h>
#include <opkiln/attention.h>
#include <opkiln/norm.h>
#include <opkiln/rope.h>

#include <cmath>
#include <cstring>
#include <numeric>

namespace opkiln::runtime {
namespace {

using at::Tensor;

// The attention operator takes head sizes that are multiples of this. Others are padded with zeros.
constexpr int64_t kHeadStep = 8;
constexpr int64_t kMaxHeadDim = 512;

std::vector<int64_t> heads_of_parts(const Settings& settings, const llm::Config& config, int layer,
                                    const AttentionOptions& options) {
  if (config.head_dim % 2 != 0 || config.head_dim > kMaxHeadDim) {
    settings.refuse(" has heads of size ", config.head_dim, "; opkiln runs even sizes up to ",
                    kMaxHeadDim);
  }
  if (config.heads % config.kv_heads != 0)
    settings.refuse(" has ", config.heads, " heads on ", config.kv_heads, " KV heads");
  std::vector<int64_t> heads{config.heads * (1 + options.has_output_gate), config.kv_heads,
                             config.kv_heads};
  if (!settings.has_tensor(stored_name(layer, "attn_qkv.weight")))
    heads.resize(options.shared_cache ? 1 : 3 - options.has_no_v_matrix);
  return heads;
}

NormedLinear load_qkv(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
                      const std::vector<int64_t>& heads) {
  const std::string stored = stored_name(layer, "attn_");
  const RmsNorm norm = load_norm(loader, layer, "attn_norm", config.width, config.epsilon);
  const HeadOrder rotated =
      rope.is_interleaved ? HeadOrder{.outer = 2, .inner = config.head_dim / 2} : HeadOrder();
  std::vector<MatrixPart> parts;
  parts.reserve(heads.size());
  for (size_t i = 0; i < heads.size(); ++i)
    parts.push_back({stored + "qkv"[i], heads[i] * config.head_dim, i < 2 ? rotated : HeadOrder()});
  return {loader, norm, weight_name(layer, "qkv"),
          load_parts(loader, stored + "qkv", parts, config.width), parts};
}

CachePlace declare_cache(Loader& loader, int layer, CacheShape shape) {
  const auto scale = [&](const char* name) {
    const std::string stored = stored_name(layer, name);
    if (!loader.settings.has_tensor(stored)) return Weight();
    loader.settings.use(stored, {1});
    return loader.computed(
        weight_name(layer, std::strchr(name, '.') + 1),
        [=](const gguf::File& file) { return file.dense(stored).reshape({}).clone(); });
  };
  CachePlace place = loader.cache(shape);
  place.k_scale = scale("attn_k.k_scale");
  place.v_scale = scale("attn_v.v_scale");
  return place;
}

std::optional<Tensor> scale_of(const Pass& pass, Weight scale) {
  const bool is_float8 = pass.caches[0].scalar_type() == at::kFloat8_e4m3fn;
  return if_defined(is_float8 && scale ? pass[scale] : Tensor());
}

}  // namespace

// Each is [tokens, heads, size], or undefined.
struct Attention::Heads {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor gate;
};

Attention::Attention(Loader& loader, const llm::Config& config, const Rope& rope, int layer,
                     const AttentionOptions& options)
    : heads_(config.heads),
      head_dim_(config.head_dim),
      padding_((kHeadStep - head_dim_ % kHeadStep) % kHeadStep),
      rope_(rope),
      options_(options),
      part_heads_(heads_of_parts(loader.settings, config, layer, options)),
      qkv_(load_qkv(loader, config, rope, layer, part_heads_)),
      output_(loader, weight_name(layer, "output"),
              {loader, stored_name(layer, "attn_output"), config.width, heads_ * head_dim_}),
      is_windowed_(options.window.value_or(config.context) < config.context),
      cache_(options.shared_cache
                 ? *options.shared_cache
                 : declare_cache(loader, layer,
                                 {config.kv_heads, head_dim_ + padding_, is_windowed_})) {
  if (options.has_head_norms)
    q_norm_ = load_norm(loader, layer, "attn_q_norm", head_dim_, config.epsilon);
  if (options.shared_cache) {
    for (const char* unread : {"attn_k.", "attn_k_norm.", "attn_v."})  // Some files have them.
      loader.settings.ignore_tensors(stored_name(layer, unread));
  } else if (options.has_head_norms) {
    k_norm_ = load_norm(loader, layer, "attn_k_norm", head_dim_, config.epsilon);
  }
  if (options.has_post_norm)
    post_norm_ = load_norm(loader, layer, "post_attention_norm", config.width, config.epsilon);
  if (options.has_sinks) {
    sinks_ = loader.floats(weight_name(layer, "attn_sinks"),
                           stored_name(layer, "attn_sinks.weight"), {heads_});
  }
}

Attention::Heads Attention::project(const Pass& pass, const Tensor& stream) const {
  const Tensor all = qkv_(pass, stream);
  const int64_t count = std::reduce(part_heads_.begin(), part_heads_.end());
  const std::vector<Tensor> parts =
      all.view_symint({all.sym_size(0), count, head_dim_}).split_with_sizes(part_heads_, 1);
  Heads heads{.q = parts[0]};
  if (options_.has_output_gate) {
    heads.gate = parts[0].slice(1, 1, 2 * heads_, 2);
    heads.q = parts[0].slice(1, 0, 2 * heads_, 2);
  }
  if (options_.shared_cache) return heads;
  heads.k = parts[1];
  heads.v = parts.back();
  return heads;
}

Tensor Attention::rotate_and_store(const Pass& pass, const Heads& heads,
                                   const Tensor& slots) const {
  const Batch& batch = pass.batch;
  Tensor q = heads.q;
  Tensor k = heads.k;
  Tensor v = heads.v;
  // The zeros of padding must not count in a norm.
  const bool fuses_norms = options_.has_head_norms && padding_ == 0 && k.defined();
  if (options_.has_head_norms && !fuses_norms) {
    q = q_norm_(pass, q);
    if (k.defined()) k = k_norm_(pass, k);
    if (k.defined() && options_.has_value_norm) v = rms_norm(v, {}, q_norm_.epsilon);
  }
  for (Tensor* part : {&q, &k, &v}) {
    if (padding_ > 0 && part->defined()) *part = at::constant_pad_nd(*part, {0, padding_});
    if (part != &v && batch.long_positions.defined())
      *part = rope(*part, batch.long_positions, pass[rope_.long_shifts], rope_.is_interleaved);
  }
  const auto weight_of = [&](const RmsNorm& norm) {
    return if_defined(fuses_norms ? pass[norm.weight] : Tensor());
  };
  const Tensor& frequencies = pass[rope_.frequencies];
  q = k.defined() ? rope_kv_cache_write(
                        pass.keys(cache_), pass.values(cache_), q, k, v, slots, batch.positions,
                        frequencies, rope_.is_interleaved, weight_of(q_norm_), weight_of(k_norm_),
                        q_norm_.epsilon, scale_of(pass, cache_.k_scale),
                        scale_of(pass, cache_.v_scale), fuses_norms && options_.has_value_norm)
                  : rope(q, batch.positions, frequencies, rope_.is_interleaved);
  // In place, the float32 factors are not rounded first.
  if (rope_.query_scales) q.narrow(2, 0, head_dim_).mul_(pass[rope_.query_scales]);
  if (batch.query_scales.defined()) q.mul_(batch.query_scales);
  return q;
}

void Attention::store(const Pass& pass, const Tensor& stream) const {
  rotate_and_store(pass, project(pass, stream), pass.batch.slots);
}

Tensor Attention::operator()(const Pass& pass, const Tensor& stream) const {
  const Batch& batch = pass.batch;
  const bool has_own_pages = is_windowed_ && batch.window_table.defined();
  const Heads heads = project(pass, stream);
  Tensor q = rotate_and_store(pass, heads, has_own_pages ? batch.window_slots : batch.slots);
  Tensor gate = heads.gate;
  if (gate.defined() && padding_ > 0) gate = at::constant_pad_nd(gate, {0, padding_});
  const bool is_by_token = batch.token_lengths.defined();
  const Tensor& lengths = is_by_token ? batch.token_lengths : batch.lengths;
  const std::optional<Tensor> cu_seqlens_q =
      is_by_token ? std::nullopt : if_defined(batch.cu_seqlens_q);
  if (!cu_seqlens_q) {
    q = q.view_symint({lengths.sym_size(0), -1, heads_, head_dim_ + padding_});
    if (gate.defined()) gate = gate.view_symint(q.sym_sizes());
  }
  const double scale = options_.scale ? rope_.score_scale * *options_.scale
                                      : rope_.score_scale / std::sqrt(head_dim_);
  Tensor x = std::get<0>(flash_attention_paged(
      q, pass.keys(cache_), pass.values(cache_),
      has_own_pages ? batch.window_table : batch.page_table, lengths, cu_seqlens_q, scale,
      /*causal=*/true, options_.window, /*softcap=*/0,
      /*batch_invariant=*/false, cu_seqlens_q ? batch.max_queries : std::nullopt, /*lookahead=*/0,
      if_defined(gate), if_defined(sinks_ ? pass[sinks_] : Tensor()),
      scale_of(pass, cache_.k_scale), scale_of(pass, cache_.v_scale)));
  if (padding_ > 0) x = x.narrow(-1, 0, head_dim_);
  return output_(pass, x.reshape_symint({stream.sym_size(0), heads_ * head_dim_}), post_norm_,
                 stream);
}

}  // namespace opkiln::runtime
