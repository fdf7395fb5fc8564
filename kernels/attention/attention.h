// Entry points of the attention kernels.
#pragma once

#include <cstdint>

#include "kernels/core/divisor.h"
#include "kernels/core/dtype.h"
#include "kernels/kv_cache/kv_cache.h"

namespace opkiln::kernels::attention {

inline constexpr int kMaxDims = 512;
// Of tokens times heads, sequences, pages and a sequence's keys. The difference of two fits an int.
inline constexpr int kMaxCount = 1 << 30;

using kv_cache::Cache;

struct Params {
  DType dtype;
  int batch;
  int tokens;  // at least one
  Divisor kv_heads;
  Divisor group;  // query heads for each KV head (GQA)
  int dim;        // a multiple of 8

  Vectors q;  // aligned
  Cache k;
  Cache v;
  int pages;
  Divisor page_size;

  Indices page_table;  // the stride is that within a row
  int64_t table_row_stride;
  int capacity;  // the most keys that a sequence may have; 0 if there are no pages
  Indices lengths;
  Indices offsets;  // without data, the batch is not ragged
  int queries;      // of every sequence, or the most that one may have in a ragged batch

  float scale;
  float softcap;  // or 0
  int window;     // keys that a query sees up to its own; kMaxCount for all
  int lookahead;  // keys that it sees after its own; kMaxCount for all
  bool batch_invariant;
  const float* sinks = nullptr;  // for each head, a logit that has no value

  void* out;  // dense, at a multiple of 16
  float* lse;
  void* workspace = nullptr;

  OPKILN_HOST_DEVICE int heads() const { return kv_heads * group; }
  OPKILN_HOST_DEVICE bool is_ragged() const { return offsets.is_given(); }
  OPKILN_HOST_DEVICE Indices pages_of(int sequence) const {
    const int64_t row = sequence * table_row_stride * (page_table.is_int64 ? 8 : 4);
    return {static_cast<const char*>(page_table.data) + row, page_table.stride,
            page_table.is_int64};
  }
};

void run_cpu(const Params& params);
int64_t cuda_workspace_bytes(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::attention
