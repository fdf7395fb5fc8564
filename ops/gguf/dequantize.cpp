// The operators that dequantize GGUF blocks.

#include "ops/gguf/gguf.h"

#include <ATen/ops/empty.h>

#include "kernels/gguf/formats/split_q4_k.h"
#include "ops/backend.h"
#include "ops/gguf/weight.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using Split = kernels::gguf::SplitQ4_K;

Tensor empty_rows(Operator op, c10::SymIntArrayRef leading, const GgufWeight& weight,
                  at::ScalarType dtype) {
  check_dtype(op, "dtype", dtype, {at::kHalf, at::kBFloat16, at::kFloat});
  at::SymDimVector shape(leading.begin(), leading.end());
  shape.push_back(weight.columns());
  return at::empty_symint(shape, weight.data().options().dtype(dtype));
}

void check_split_form(Operator op, const Tensor& packed, const Tensor& scales, const Tensor& mins) {
  check_dtype(op, "packed", packed.scalar_type(), {at::kByte});
  TORCH_SYM_CHECK(packed.sym_size(-1).sym_eq(Split::kBytes), op, "packed must have ", Split::kBytes,
                  " bytes for each block, but has shape ", packed.sym_sizes());
  const c10::SymIntArrayRef blocks = packed.sym_sizes().slice(0, packed.dim() - 1);
  for (const Named operand : {Named{"scales", scales}, Named{"mins", mins}}) {
    check_dtype(op, operand.name, operand.tensor.scalar_type(), {at::kHalf});
    check_same_device(op, operand, {"packed", packed});
    TORCH_CHECK(have_same_sizes(operand.tensor.sym_sizes(), blocks), op, operand.name,
                " must have one value for each block (", blocks, "), but has shape ",
                operand.tensor.sym_sizes());
  }
}

Tensor dequantize_split_form(const Tensor& packed, const Tensor& scales, const Tensor& mins,
                             c10::SymIntArrayRef shape) {
  Tensor out = at::empty_symint(shape, scales.options());
  if (!has_work(out)) return out;
  const Tensor dense[] = {aligned_dense(packed), scales.contiguous(), mins.contiguous()};
  // Rows of whole blocks are one long row.
  const int64_t columns = out.size(-1) % Split::kValues == 0 ? out.numel() : out.size(-1);
  run_on(out.device(),
         kernels::gguf::SplitDequantizeParams{.packed = dense[0].const_data_ptr<uint8_t>(),
                                              .scales = dense[1].const_data_ptr(),
                                              .mins = dense[2].const_data_ptr(),
                                              .rows = out.numel() / columns,
                                              .columns = columns,
                                              .out = out.mutable_data_ptr()});
  return out;
}

}  // namespace

Tensor gguf_dequantize(const Tensor& data, int64_t type, at::ScalarType dtype) {
  const Operator op{"gguf_dequantize"};
  const GgufWeight weight(op, data, type);
  Tensor out = empty_rows(op, data.sym_sizes().slice(0, data.dim() - 1), weight, dtype);
  if (has_work(out)) weight.as_matrix().dequantize_into(out);
  return out;
}

Tensor gguf_embedding(const Tensor& ids, const Tensor& data, int64_t type, at::ScalarType dtype) {
  const Operator op{"gguf_embedding"};
  check_index(op, "ids", ids);
  check_rank(op, "data", data, 2, "[rows, bytes_per_row]");
  check_same_device(op, {"ids", ids}, {"data", data});
  const GgufWeight weight(op, data, type);
  Tensor out = empty_rows(op, ids.sym_sizes(), weight, dtype);
  if (has_work(out)) weight.dequantize_into(out, ids);
  return out;
}

Tensor dequant_gguf_q4k(const Tensor& packed, const Tensor& scales, const Tensor& mins) {
  const Operator op{"dequant_gguf_q4k"};
  check_rank(op, "packed", packed, 2, "[blocks, 16]");
  check_split_form(op, packed, scales, mins);
  return dequantize_split_form(packed, scales, mins, {packed.sym_size(0), Split::kValues});
}

Tensor dequant_gguf_q4k_batched(const Tensor& packed, const Tensor& scales, const Tensor& mins,
                                c10::SymInt feat_len) {
  const Operator op{"dequant_gguf_q4k_batched"};
  check_rank(op, "packed", packed, 4, "[batch, seq, blocks, 16]");
  check_split_form(op, packed, scales, mins);
  TORCH_SYM_CHECK(feat_len.sym_ge(0), op, "feat_len must not be negative, but is ", feat_len);
  const c10::SymInt spare = packed.sym_size(2) * Split::kValues - feat_len;
  TORCH_SYM_CHECK(spare.sym_ge(0) & spare.sym_lt(Split::kValues), op,
                  "feat_len must end in the last of a row's ", packed.sym_size(2),
                  " blocks of 32, but is ", feat_len);
  return dequantize_split_form(packed, scales, mins,
                               {packed.sym_size(0), packed.sym_size(1), std::move(feat_len)});
}

}  // namespace opkiln::ops
