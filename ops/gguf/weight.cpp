#include "ops/gguf/weight.h"

#include <algorithm>
#include <map>
#include <string>

#include "ops/backend.h"

namespace opkiln::ops {
namespace {

using kernels::gguf::Layout;

std::string describe_unsupported(int64_t type) {
  static const std::map<int64_t, const char*> names{
      {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"}, {26, "I32"}, {27, "I64"}, {28, "F64"}};
  const auto found = names.find(type);
  return c10::str(found == names.end() ? "unknown" : found->second, " (", type, ")");
}

const Layout* check_type(Operator op, int64_t type) {
  for (const Layout& layout : kernels::gguf::layouts()) {
    if (layout.id == type) return &layout;
  }
  std::string choices;
  for (const Layout& layout : kernels::gguf::layouts())
    choices += c10::str(choices.empty() ? "" : ", ", layout.name, " (", layout.id, ")");
  TORCH_CHECK(false, op, "type must be one of ", choices, ", but is ", describe_unsupported(type));
}

bool stores(const Layout& layout, at::ScalarType dtype) {
  return (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) &&
         layout.dtype == dtype_of(dtype);
}

}  // namespace

GgufWeight::GgufWeight(Operator op, const at::Tensor& data, int64_t type)
    : data_(data), layout_(check_type(op, type)) {
  // The gguf package holds F32 and F16 tensors as floats.
  if (!stores(*layout_, data.scalar_type()))
    check_dtype(op, "data", data.scalar_type(), {at::kByte});
  TORCH_CHECK(data.dim() > 0, op, "data must be [..., bytes_per_row], but has shape []");
  const c10::SymInt bytes = data.sym_size(-1) * data.element_size();
  TORCH_SYM_CHECK((bytes % layout_->block_bytes).sym_eq(0), op, "a row of data must be whole ",
                  layout_->name, " blocks of ", layout_->block_bytes, " bytes, but has ", bytes,
                  " bytes");
}

c10::SymInt GgufWeight::columns() const {
  return data_.sym_size(-1) * data_.element_size() / layout_->block_bytes * layout_->block_values;
}

GgufWeight GgufWeight::scaled(Operator op, const std::optional<at::Tensor>& scale) const {
  if (!scale || !scale->defined()) return *this;
  check_dtype(op, "scale", scale->scalar_type(), {at::kFloat});
  check_same_device(op, {"scale", *scale}, {"data", data_});
  const c10::SymIntArrayRef rows = data_.sym_sizes().slice(0, data_.dim() - 1);
  TORCH_CHECK(have_same_sizes(scale->sym_sizes(), rows), op,
              "scale must have one value for each of the ", c10::Join(" x ", rows),
              " rows of data, but has shape ", scale->sym_sizes());
  // The dispatcher, which would undo a lazy negation, does not look into an optional list.
  return {data_, layout_, scale->is_meta() ? *scale : scale->resolve_neg().contiguous()};
}

GgufWeight GgufWeight::as_matrix() const { return {data_.reshape({-1, data_.size(-1)}), layout_}; }

GgufWeight GgufWeight::expert(int64_t index) const {
  return {data_[index], layout_, scale_.defined() ? scale_[index] : scale_};
}

GgufWeight GgufWeight::rows(int64_t first, int64_t count) const {
  if (count >= data_.size(0)) return *this;
  return {data_.slice(0, first, first + count), layout_,
          scale_.defined() ? scale_.slice(0, first, first + count) : scale_};
}

GgufWeight GgufWeight::column_range(int64_t first, int64_t count) const {
  const auto place = [&](int64_t column) {
    return column / layout_->block_values * layout_->block_bytes / data_.element_size();
  };
  return {data_.slice(1, place(first), place(first + count)), layout_, scale_};
}

bool GgufWeight::is_readable() const {
  auto bits = reinterpret_cast<uintptr_t>(data_.const_data_ptr());
  for (int64_t dim = 0; dim + 1 < data_.dim(); ++dim)
    bits |= data_.size(dim) > 1 ? data_.stride(dim) * data_.element_size() : 0;
  return (data_.stride(-1) == 1 || data_.size(-1) == 1) && bits % layout_->alignment == 0;
}

GgufWeight GgufWeight::readable() const {
  return is_readable() ? *this
                       : GgufWeight(data_.clone(at::MemoryFormat::Contiguous), layout_, scale_);
}

kernels::gguf::Weight GgufWeight::for_kernels() const {
  return {
      .type = layout_->id,
      .data = static_cast<const uint8_t*>(data_.const_data_ptr()),
      .rows = data_.size(0),
      .columns = columns().expect_int(),
      .row_stride = (data_.size(0) > 1 ? data_.stride(0) : data_.size(1)) * data_.element_size()};
}

std::optional<at::Tensor> GgufWeight::viewed_as(at::ScalarType dtype) const {
  if (scale_.defined()) return std::nullopt;
  if (data_.scalar_type() == dtype) return data_;
  if (!stores(*layout_, dtype) || !is_readable()) return std::nullopt;
  const bool can_view = (data_.storage_offset() | data_.stride(0)) % layout_->block_bytes == 0;
  return can_view ? std::optional(data_.view(dtype)) : std::nullopt;
}

void GgufWeight::dequantize_into(const at::Tensor& out, const at::Tensor& ids) const {
  const GgufWeight source = readable();
  const at::Tensor flat_ids = ids.defined() ? ids.reshape(-1) : ids;
  run_on(out.device(), kernels::gguf::DequantizeParams{
                           .weight = source.for_kernels(),
                           .ids = ids.defined() ? indices_of(flat_ids) : kernels::Indices{},
                           .rows = out.numel() / out.size(-1),
                           .dtype = dtype_of(out),
                           .out = out.mutable_data_ptr()});
}

}  // namespace opkiln::ops
