// Entry points of the attention kernels.
#pragma once

#include <cstdint>

#include "kernels/core/divisor.h"
#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"

namespace opkiln::kernels::attention {

inline constexpr int kMaxDims = 256;
// Of tokens times heads, sequences, pages and a sequence's keys. The difference of two fits an int.
inline constexpr int kMaxCount = 1 << 30;

// int32 or int64 values.
struct Indices {
  const void* data;
  int64_t stride;
  bool is_wide;

  OPKILN_HOST_DEVICE int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(data)[i * stride]
                   : static_cast<const int32_t*>(data)[i * stride];
  }
};

// [tokens, heads, dim], dense in dim. Strides are in bytes.
struct Vectors {
  const char* data;
  int64_t token_stride;
  int64_t head_stride;

  OPKILN_HOST_DEVICE const char* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  bool is_aligned() const {
    return (reinterpret_cast<intptr_t>(data) | token_stride | head_stride) % 16 == 0;
  }
};

// [pages, page_size, kv_heads, dim], dense in dim. Strides are in bytes.
struct Cache {
  char* data;
  int64_t page_stride;
  int64_t slot_stride;
  int64_t head_stride;

  OPKILN_HOST_DEVICE char* at(int64_t page, int64_t slot, int64_t head) const {
    return data + page * page_stride + slot * slot_stride + head * head_stride;
  }
  bool is_aligned() const {
    return (reinterpret_cast<intptr_t>(data) | page_stride | slot_stride | head_stride) % 16 == 0;
  }
};

struct Params {
  DType dtype;
  int batch;
  int tokens;  // at least one
  Divisor kv_heads;
  Divisor group;  // query heads for each KV head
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

  void* out;  // dense, at a multiple of 16
  float* lse;
  void* workspace = nullptr;

  OPKILN_HOST_DEVICE int heads() const { return kv_heads * group; }
  OPKILN_HOST_DEVICE bool is_ragged() const { return offsets.data != nullptr; }
  OPKILN_HOST_DEVICE Indices pages_of(int sequence) const {
    const int64_t row = sequence * table_row_stride * (page_table.is_wide ? 8 : 4);
    return {static_cast<const char*>(page_table.data) + row, page_table.stride, page_table.is_wide};
  }
};

void run_cpu(const Params& params);
int64_t cuda_workspace_bytes(const Params& params);
void run_cuda(const Params& params, Stream stream);

// Copies each token's keys and values to its slot, if the caches have such a slot. No size is zero.
struct CacheWrite {
  Vectors k;
  Vectors v;
  Cache k_cache;
  Cache v_cache;
  Indices slots;
  int64_t tokens;
  int64_t heads;
  int64_t head_bytes;  // even
  int64_t pages;
  int64_t page_size;

  OPKILN_HOST_DEVICE bool has(int64_t slot) const { return slot >= 0 && slot < pages * page_size; }
};

void run_cpu(const CacheWrite& write);
void run_cuda(const CacheWrite& write, Stream stream);

}  // namespace opkiln::kernels::attention
