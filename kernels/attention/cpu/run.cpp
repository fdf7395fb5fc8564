// Shares attention out among threads, which claim tasks as they come free. The keys of a sequence
// with few rows are divided by their number alone, so a result never depends on the batch or the
// threads.

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/attention/cpu/cpu_tier.h"
#include "kernels/cpu/ragged.h"
#include "kernels/cpu/types.h"

namespace opkiln::kernels::attention {
namespace {

constexpr int kMaxDividedRows = 16;
// Shorter parts keep more threads busy, but each starts with cold keys and has to be merged.
constexpr int kMinPartKeys = 256;
constexpr int kMaxParts = 16;

// One sequence's tasks: for each KV head, each tile of rows or each part of the keys.
struct Work {
  Sequence sequence;
  int row_tiles;
  int parts;
  int64_t first_task;
  int64_t first_state;  // of its parts

  int rows(const Params& p) const { return sequence.queries * p.group; }
  int64_t state_of(const Params& p, int kv_head, int part) const {
    return first_state + (int64_t{kv_head} * parts + part) * rows(p);
  }
};

Sequence checked_sequence(const Params& p, int index) {
  Sequence sequence = sequence_at(p, index);
  if (sequence.queries == 0) return sequence;
  const Indices table = p.pages_of(index);
  const Range entries = entries_for(p, needed_keys(p, sequence));
  for (int entry = entries.begin; entry < entries.end; ++entry) {
    if (!is_page(p, table[entry])) sequence.invalidate();
  }
  return sequence;
}

constexpr auto kExp = [](float x) { return std::exp(x); };

void store(const Params& p, int64_t place, const RowState& state, bool is_query = true) {
  SoftmaxState total = state;
  float factor = p.sinks != nullptr && is_query ? total.add_sink(p.sinks[place % p.heads()]) : 1;
  factor *= total.normalizer();
  p.lse[place] = total.lse();
  cpu::Floats::dispatch(p.dtype, [&]<class T>() {
    T* out = static_cast<T*>(p.out) + place * p.dim;
    for (int i = 0; i < p.dim; ++i) out[i] = T(state.acc[i] * factor);
  });
}

void merge(RowState& state, const RowState& other, int dim) {
  const float own = state.raise<1>({other}, kExp);
  const float added = state.add(other, kExp);
  for (int i = 0; i < dim; ++i) state.acc[i] = state.acc[i] * own + other.acc[i] * added;
}

void run_numbered(const Params& p, const Work& work, int number, RowState* own, RowState* parts) {
  const int pieces = work.row_tiles * work.parts;
  // The heads of one part lie in the same memory, and so do the tiles of rows of one head.
  const int kv_head = work.parts > 1 ? number % p.kv_heads : number / pieces;
  const int turn = work.parts > 1 ? number / p.kv_heads : number % pieces;
  const int piece = pieces - 1 - turn;  // The last rows see the most keys.
  Task task = whole_task(p, work.sequence, kv_head, piece / work.parts * kCpuRows, kCpuRows);
  RowState* states = own;
  if (work.parts > 1) {
    const int share = ceil_div(task.keys.size(), work.parts);
    task.keys.begin += piece * share;
    task.keys.end = std::min(task.keys.end, task.keys.begin + share);
    states = parts + work.state_of(p, kv_head, piece);
  }
  cpu::dispatch_tier(cpu::best_tier(),
                     [&]<cpu::Tier kTier>() { run_task<kTier>(p, task, states); });
  for (int row = 0; work.parts == 1 && row < task.rows.count; ++row) {
    if (task.is_bad) states[row].row_sum = NAN;
    store(p, task.rows.place(p, row), states[row]);
  }
}

void merge_parts(const Params& p, const Work& work, RowState* parts) {
  for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
    const Rows rows{work.sequence.first_token, kv_head, 0, work.rows(p)};
    for (int row = 0; row < rows.count; ++row) {
      RowState& state = parts[work.state_of(p, kv_head, 0) + row];
      for (int part = 1; part < work.parts; ++part) {
        merge(state, parts[work.state_of(p, kv_head, part) + row], p.dim);
      }
      store(p, rows.place(p, row), state);
    }
  }
}

void fill_stray_tokens(const Params& p) {
  cpu::for_each_stray_token(queries_of(p), [&](int token, bool is_padding) {
    const RowState state{{.row_sum = is_padding ? 0 : NAN}, {}};
    for (int head = 0; head < p.heads(); ++head)
      store(p, token * p.heads() + head, state, /*is_query=*/false);
  });
}

}  // namespace

void run_cpu(const Params& p) {
  std::vector<Work> works;
  int64_t tasks = 0;
  int64_t states = 0;
  for (int index = 0; index < p.batch; ++index) {
    Work work{.sequence = checked_sequence(p, index), .first_task = tasks, .first_state = states};
    if (work.sequence.queries == 0) continue;
    const int keys = needed_keys(p, work.sequence).size();
    work.row_tiles = ceil_div(work.rows(p), kCpuRows);
    work.parts =
        work.rows(p) <= kMaxDividedRows ? std::clamp(keys / kMinPartKeys, 1, kMaxParts) : 1;
    tasks += int64_t{p.kv_heads} * work.row_tiles * work.parts;
    if (work.parts > 1) states = work.state_of(p, p.kv_heads, 0);
    works.push_back(work);
  }

  const auto parts = std::make_unique_for_overwrite<RowState[]>(states);
  std::atomic<int64_t> claimed = 0;
  at::parallel_for(0, std::min<int64_t>(tasks, at::get_num_threads()), 1, [&](int64_t, int64_t) {
    RowState own[kCpuRows];
    auto work = works.begin();
    for (int64_t task = claimed++; task < tasks; task = claimed++) {
      while (work + 1 != works.end() && work[1].first_task <= task) ++work;
      run_numbered(p, *work, static_cast<int>(task - work->first_task), own, parts.get());
    }
  });
  for (const Work& work : works) {
    if (work.parts > 1) merge_parts(p, work, parts.get());
  }
  if (p.is_ragged()) fill_stray_tokens(p);
}

}  // namespace opkiln::kernels::attention
