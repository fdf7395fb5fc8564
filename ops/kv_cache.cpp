#include "ops/kv_cache.h"

#include <algorithm>

#include "ops/attention.h"
#include "ops/backend.h"
#include "ops/mutation.h"

namespace opkiln::ops {

using at::Tensor;

namespace {

constexpr Operator kWrite{"kv_cache_write"};

// A dimension of one element may have any stride, which must not count against the alignment.
int64_t byte_stride(const Tensor& tensor, int64_t dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
}

void check_sources(Operator op, const Tensor& cache, const Tensor& k, const Tensor& v,
                   const Tensor& slots) {
  check_same_dtype(op, {"v", v}, {"k", k});
  check_same_device(op, {"v", v}, {"k", k});
  check_index(op, "slots", slots);
  check_same_device(op, {"slots", slots}, {"k", k});
  at::SymDimVector shape(slots.sym_sizes().begin(), slots.sym_sizes().end());
  shape.append({cache.sym_size(2), cache.sym_size(3)});
  TORCH_CHECK(have_same_sizes(k.sym_sizes(), shape), op,
              "k must have the shape of slots followed by the cache's kv_heads and dim (",
              c10::SymIntArrayRef(shape), "), but has ", k.sym_sizes());
  check_same_shape(op, {"v", v}, {"k", k});
}

void check_scales(Operator op, const CacheScales& scales, const Tensor& cache) {
  for (const Named scale : {Named{"k_scale", scales.k}, Named{"v_scale", scales.v}}) {
    if (!scale.tensor.defined()) continue;
    TORCH_CHECK(is_float8(cache), op, scale.name, " needs a float8_e4m3fn cache");
    check_dtype(op, scale.name, scale.tensor.scalar_type(), {at::kFloat});
    check_same_device(op, scale, {"the cache", cache});
    TORCH_CHECK(
        scale.tensor.dim() == 0 || have_same_sizes(scale.tensor.sym_sizes(), {cache.sym_size(2)}),
        op, scale.name, " must have shape [] or [", cache.sym_size(2),
        "], for the KV heads, but has ", scale.tensor.sym_sizes());
  }
}

// The buffer as [2, pages, page_size, kv_heads, dim].
Tensor in_standard_order(const Tensor& kv_cache, std::string_view layout) {
  constexpr std::string_view kAxes = "2PNHD";
  TORCH_CHECK(std::is_permutation(layout.begin(), layout.end(), kAxes.begin(), kAxes.end()) &&
                  layout.back() == 'D',
              kWrite,
              "layout must name the axes 2 (K and V), P (pages), N (slots of a page) and H (heads) "
              "in any order and then D, such as \"P2NHD\", but is \"",
              layout, "\"");
  Tensor buffer = kv_cache;
  if (buffer.dim() == 4 && layout.ends_with("2D")) {
    TORCH_SYM_CHECK((buffer.sym_size(3) % 2).sym_eq(0), kWrite,
                    "kv_cache must have K and V side by side in its last axis, but has shape ",
                    buffer.sym_sizes());
    buffer = buffer.unflatten_symint(3, {2, buffer.sym_size(3) / 2});
  }
  const auto pair_axis = static_cast<int64_t>(layout.find('2'));
  TORCH_CHECK(buffer.dim() == 5 && buffer.sym_size(pair_axis) == 2, kWrite,
              "kv_cache must have the layout ", layout, ", but has shape ", kv_cache.sym_sizes());
  at::DimVector order;
  for (const char axis : kAxes) order.push_back(static_cast<int64_t>(layout.find(axis)));
  return buffer.permute(order);
}

void check_cache(Operator op, Named cache, Named like) {
  if (!is_float8(cache.tensor)) check_same_dtype(op, cache, like);
  check_same_device(op, cache, like);
  const Tensor& tensor = cache.tensor;
  TORCH_SYM_CHECK(tensor.sym_stride(-1).sym_eq(1) | tensor.sym_size(-1).sym_le(1) |
                      tensor.sym_numel().sym_eq(0),
                  op, cache.name,
                  " is never copied, so its last stride must be 1, but its strides are ",
                  tensor.sym_strides());
}

}  // namespace

void check_caches(Operator op, const Tensor& k_cache, const Tensor& v_cache, Named like,
                  const CacheScales& scales) {
  check_rank(op, "k_cache", k_cache, 4, "[pages, page_size, kv_heads, dim]");
  check_same_shape(op, {"v_cache", v_cache}, {"k_cache", k_cache});
  check_cache(op, {"k_cache", k_cache}, like);
  check_cache(op, {"v_cache", v_cache}, like);
  check_same_dtype(op, {"v_cache", v_cache}, {"k_cache", k_cache});
  check_scales(op, scales, k_cache);
}

kernels::kv_cache::Cache cache_of(const Tensor& cache, const Tensor& scale) {
  return {.data = static_cast<char*>(const_cast<void*>(cache.const_data_ptr())),
          .page_stride = byte_stride(cache, 0),
          .slot_stride = byte_stride(cache, 1),
          .head_stride = byte_stride(cache, 2),
          .is_float8 = is_float8(cache),
          .scales = scale.defined() ? scale.const_data_ptr<float>() : nullptr,
          .scale_stride = scale.defined() && scale.dim() > 0 ? scale.stride(0) : 0};
}

kernels::Vectors vectors_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), byte_stride(tensor, 0),
          byte_stride(tensor, 1)};
}

void check_write(Operator op, const Tensor& k_cache, const Tensor& v_cache, const Tensor& k,
                 const Tensor& v, const Tensor& slots, const CacheScales& scales) {
  check_float(op, "k", k);
  check_caches(op, k_cache, v_cache, {"k", k}, scales);
  check_sources(op, k_cache, k, v, slots);
  check_elements_distinct(op, {"k_cache", k_cache});
  check_elements_distinct(op, {"v_cache", v_cache});
  check_disjoint(op, {"v_cache", v_cache}, {"k_cache", k_cache});
}

Tensor readable_heads(const Tensor& source, std::initializer_list<Tensor> written) {
  const Tensor flat = source.dim() == 2 ? source.unsqueeze(0) : source.flatten(0, -3);
  const auto overlaps = [&](const Tensor& cache) { return share_memory(flat, cache); };
  const bool is_safe = flat.stride(2) == 1 && std::ranges::none_of(written, overlaps);
  return is_safe ? flat : flat.clone(at::MemoryFormat::Contiguous);
}

PreparedWrite::PreparedWrite(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k,
                             const Tensor& v, const Tensor& slots, const CacheScales& scales)
    : keys(readable_heads(k, {k_cache, v_cache})),
      values(readable_heads(v, {k_cache, v_cache})),
      flat_slots(slots.reshape(-1)),
      params{.dtype = dtype_of(k),
             .k = vectors_of(keys),
             .v = vectors_of(values),
             .k_cache = cache_of(k_cache, scales.k),
             .v_cache = cache_of(v_cache, scales.v),
             .slots = indices_of(flat_slots),
             .tokens = keys.size(0),
             .heads = keys.size(1),
             .head_bytes = keys.size(2) * keys.element_size(),
             .pages = k_cache.size(0),
             .page_size = k_cache.size(1)} {}

void write_checked(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
                   const Tensor& slots, const CacheScales& scales) {
  if (!has_work(k) || !has_work(k_cache)) return;
  run_on(k.device(), PreparedWrite(k_cache, v_cache, k, v, slots, scales).params);
}

void kv_cache_write(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
                    const Tensor& slots, const std::optional<Tensor>& k_scale,
                    const std::optional<Tensor>& v_scale) {
  const CacheScales scales(k_scale, v_scale);
  check_write(kWrite, k_cache, v_cache, k, v, slots, scales);
  mark_changed(k_cache);
  mark_changed(v_cache);
  write_checked(k_cache, v_cache, k, v, slots, scales);
}

void kv_cache_write_combined(const Tensor& kv_cache, const Tensor& k, const Tensor& v,
                             const Tensor& slots, std::string_view layout,
                             const std::optional<Tensor>& k_scale,
                             const std::optional<Tensor>& v_scale) {
  const CacheScales scales(k_scale, v_scale);
  check_float(kWrite, "k", k);
  const Tensor pair = in_standard_order(kv_cache, layout);
  check_cache(kWrite, {"kv_cache", kv_cache}, {"k", k});
  const Tensor k_cache = pair.select(0, 0);
  check_scales(kWrite, scales, k_cache);
  check_sources(kWrite, k_cache, k, v, slots);
  check_elements_distinct(kWrite, {"kv_cache", kv_cache});
  mark_changed(kv_cache);
  write_checked(k_cache, pair.select(0, 1), k, v, slots, scales);
}

}  // namespace opkiln::ops
