// What the index tensors say about a sequence, and the pieces of work that it is cut into.
#pragma once

#include <cstdint>

#include "kernels/attention/attention.h"
#include "kernels/core/ragged.h"

namespace opkiln::kernels::attention {

OPKILN_HOST_DEVICE RaggedBatch queries_of(const Params& p) {
  return {p.batch, p.tokens, p.offsets, p.queries};
}

struct Sequence {
  int index;
  int first_token;
  int queries;  // 0 if its query range is invalid
  int keys;     // 0 if it is bad
  bool has_valid_range;
  bool is_bad;  // its results are NaN

  // Among the keys. It is negative for a query that comes before them all.
  OPKILN_HOST_DEVICE int first_position() const { return keys - queries; }

  OPKILN_HOST_DEVICE void invalidate() {
    keys = 0;
    is_bad = true;
  }
};

OPKILN_HOST_DEVICE Sequence sequence_at(const Params& p, int index) {
  const int64_t keys = p.lengths[index];
  const TokenRange range = queries_of(p).range_of(index);
  Sequence sequence{index,
                    range.tokens.begin,
                    range.is_valid ? range.tokens.size() : 0,
                    static_cast<int>(keys),
                    range.is_valid,
                    false};
  if (keys < 0 || keys > p.capacity) sequence.invalidate();
  return sequence;
}

// Those of the first `keys` keys that the query at `position` sees.
OPKILN_HOST_DEVICE Range visible_keys(const Params& p, int position, int keys) {
  const int end = max(0, min(position + 1, keys - p.lookahead) + p.lookahead);
  return {min(end, max(0, position + 1 - p.window)), end};
}

// The keys that any of the queries from `first` to `last` sees.
OPKILN_HOST_DEVICE Range needed_keys(const Params& p, const Sequence& sequence, int first,
                                     int last) {
  return {visible_keys(p, sequence.first_position() + first, sequence.keys).begin,
          visible_keys(p, sequence.first_position() + last, sequence.keys).end};
}

OPKILN_HOST_DEVICE Range needed_keys(const Params& p, const Sequence& sequence) {
  return needed_keys(p, sequence, 0, sequence.queries - 1);
}

// The entries of a sequence's page table that hold these keys.
OPKILN_HOST_DEVICE Range entries_for(const Params& p, Range keys) {
  if (keys.size() <= 0) return {};
  return {keys.begin / p.page_size, (keys.end - 1) / p.page_size + 1};
}

OPKILN_HOST_DEVICE bool is_page(const Params& p, int64_t id) { return id >= 0 && id < p.pages; }

// A row is one query head of one token. The rows that share a sequence and a KV head are numbered
// token by token, so that the heads of a GQA group fill a tile together. With groups of four:
//
//   row      0   1   2   3   4   5   6   7  ...
//   token    0   0   0   0   1   1   1   1
//   head     0   1   2   3   0   1   2   3
struct Rows {
  int first_token;  // of the sequence
  int kv_head;
  int first;
  int count;

  OPKILN_HOST_DEVICE int query(const Params& p, int row) const { return (first + row) / p.group; }
  OPKILN_HOST_DEVICE int head(const Params& p, int row) const {
    return kv_head * p.group + (first + row) % p.group;
  }
  OPKILN_HOST_DEVICE const char* source(const Params& p, int row) const {
    return p.q.at(first_token + query(p, row), head(p, row));
  }
  // The row's place in `lse`.
  OPKILN_HOST_DEVICE int64_t place(const Params& p, int row) const {
    return (first_token + query(p, row)) * p.heads() + head(p, row);
  }
};

// Some rows against some keys.
struct Task {
  static constexpr int kWhole = -1;

  Rows rows;
  Range keys;
  int sequence;
  int first_position;
  int slot;  // for the partial results, if the rows have other keys too; or kWhole
  bool is_bad;

  OPKILN_HOST_DEVICE Range keys_of(const Params& p, int row) const {
    return visible_keys(p, first_position + rows.query(p, row), keys.end);
  }
};

// Up to `max_rows` rows with all the keys that they need.
OPKILN_HOST_DEVICE Task whole_task(const Params& p, const Sequence& sequence, int kv_head,
                                   int first_row, int max_rows) {
  const Rows rows{sequence.first_token, kv_head, first_row,
                  min(max_rows, sequence.queries * p.group - first_row)};
  return {rows,           needed_keys(p, sequence, rows.query(p, 0), rows.query(p, rows.count - 1)),
          sequence.index, sequence.first_position(),
          Task::kWhole,   sequence.is_bad};
}

}  // namespace opkiln::kernels::attention
