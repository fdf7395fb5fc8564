#include "runtime/engine/inputs.h"

#include <ATen/ops/index_select.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "runtime/engine/device.h"

namespace opkiln::runtime {
namespace {

// Up to here a token with drafts is quicker as that many sequences of the decode kernel, which read
// the same keys through L2, than as one of the prefill kernel.
constexpr int64_t kMaxPagesByToken = 256;

// Finer classes waste less of each step, and take more captures.
int64_t batch_class(int64_t batch) {
  const int64_t step = batch <= 8 ? 1 : batch <= 16 ? 2 : batch <= 64 ? 8 : batch <= 256 ? 16 : 32;
  return (batch + step - 1) / step * step;
}

// Attention has a quicker kernel for a narrow table, so the width follows the lengths.
int64_t width_class(int64_t pages) { return std::bit_ceil<uint64_t>(std::max<int64_t>(pages, 64)); }

}  // namespace

StepInputs::StepInputs(const std::vector<Work>& works, bool pads_decode, bool is_of_drafter)
    : shape{.is_of_drafter = is_of_drafter} {
  measure(works, pads_decode);
  if (works[0].slot != kNoSlot) write_states(works);
  write_pages(works, /*of_windows=*/false, slots_, table_);
  if (!is_of_drafter && !works[0].sequence->window.pages.empty())
    write_pages(works, /*of_windows=*/true, window_slots_, window_table_);
  write_network(works);
  write_drawn(works);
  write_sampler(works);
}

void StepInputs::measure(const std::vector<Work>& works, bool pads_decode) {
  std::map<uint64_t, Adapters::value_type> by_serial;
  bool has_plain = false;
  for (const Work& work : works) {
    shape.tokens += work.count;
    shape.max_queries = std::max(shape.max_queries, work.count);
    shape.table_width = std::max(shape.table_width, pages_for(work.start + work.count));
    is_decode &= work.is_decode || work.count == 1;
    if (shape.is_of_drafter) continue;
    const std::optional<llm::Adapter>& adapter = work.sequence->request->adapter;
    if (adapter) by_serial.try_emplace(adapter->parts()->serial, adapter->parts());
    has_plain |= !adapter;
    shape.has_long_rope |= work.sequence->needs_long_rope();
  }
  shape.sequences = std::ssize(works);
  if (pads_decode && is_decode) {
    shape.table_width = width_class(shape.table_width);
    attends_by_token_ = shape.max_queries > 1 && shape.table_width <= kMaxPagesByToken;
    if (shape.max_queries == 1 && !shape.is_of_drafter) {
      shape.tokens = shape.sequences = batch_class(shape.sequences);
    } else if (shape.is_ragged()) {
      shape.tokens = batch_class(shape.tokens);
      shape.max_queries = kMaxDecodeTokens;
      if (!shape.is_ragged()) ++shape.tokens;
    }
  }
  for (const auto& [serial, adapter] : by_serial) {
    shape.adapters.push_back(serial);
    adapters.push_back(adapter);
  }
  shape.has_adapter_ids = adapters.size() + has_plain > 1;
}

StepInputs::Span StepInputs::reserve(int64_t size, int64_t fill) {
  const Span span{words(), size};
  words_.resize(words() + size, fill);
  return span;
}

void StepInputs::write_states(const std::vector<Work>& works) {
  state_slots_ = reserve(shape.sequences, kNoSlot);
  initial_slots_ = reserve(shape.sequences, kNoSlot);
  checkpoints_ = reserve(2 * shape.sequences, kNoSlot);
  for (int64_t row = 0; row < std::ssize(works); ++row) {
    words_[state_slots_.start + row] = works[row].slot;
    words_[initial_slots_.start + row] = works[row].initial_slot;
    words_[checkpoints_.start + 2 * row] = works[row].checkpoint_slot;
    words_[checkpoints_.start + 2 * row + 1] = works[row].checkpoint;
  }
}

void StepInputs::write_pages(const std::vector<Work>& works, bool of_windows, Span& slots,
                             Span& table) {
  slots = reserve(shape.tokens, -1);  // Padding stores no keys.
  table = reserve(table_rows() * shape.table_width);
  int64_t token = 0;
  for (int64_t row = 0; row < std::ssize(works); ++row) {
    const Work& work = works[row];
    // Attention reads no entry that has left the window.
    const std::vector<int>& pages =
        of_windows ? work.sequence->window.pages : work.sequence->pages.pages;
    const int64_t end = work.start + work.count;
    const auto write_row = [&](int64_t place) {
      std::copy_n(pages.begin(), pages_for(end), &words_[table.start + place * shape.table_width]);
    };
    for (int64_t position = work.start; position < end; ++position, ++token) {
      words_[slots.start + token] = pages[position / kPageSize] * kPageSize + position % kPageSize;
      if (attends_by_token_) write_row(token);
    }
    if (!attends_by_token_) write_row(row);
  }
}

void StepInputs::write_network(const std::vector<Work>& works) {
  tokens_ = reserve(shape.tokens);
  positions_ = reserve(shape.tokens);
  long_positions_ = reserve(shape.has_long_rope ? shape.tokens : 0);
  adapter_ids_ = reserve(shape.has_adapter_ids ? shape.tokens : 0, -1);
  lengths_ = reserve(shape.sequences);
  token_lengths_ = reserve(attends_by_token_ ? shape.tokens : 0);
  cu_seqlens_ = reserve(shape.is_ragged() ? shape.sequences + 1 : 0);

  int64_t token = 0;
  for (int64_t row = 0; row < std::ssize(works); ++row) {
    const Work& work = works[row];
    const Sequence& sequence = *work.sequence;
    const int64_t end = work.start + work.count;
    if (shape.has_adapter_ids && sequence.adapter() != nullptr) {
      const auto place = std::ranges::find(shape.adapters, sequence.adapter()->serial);
      std::fill_n(&words_[adapter_ids_.start + token], work.count, place - shape.adapters.begin());
    }
    for (int64_t position = work.start; position < end; ++position, ++token) {
      if (const int64_t draft = position - std::ssize(sequence.tokens);
          draft < std::ssize(work.draft_tokens))
        words_[tokens_.start + token] =
            draft < 0 ? sequence.tokens[position] : work.draft_tokens[draft];
      words_[positions_.start + token] = position;
      if (attends_by_token_) words_[token_lengths_.start + token] = position + 1;
      if (shape.has_long_rope && sequence.needs_long_rope())
        words_[long_positions_.start + token] = position;
    }
    words_[lengths_.start + row] = end;
    if (shape.is_ragged()) words_[cu_seqlens_.start + row + 1] = token;
  }
}

// After the network's inputs, whose places must follow from the shape alone.
void StepInputs::write_drawn(const std::vector<Work>& works) {
  drawn_rows_.start = words();
  for (const Work& work : works) {
    if (work.drawn_row >= 0) words_.push_back(work.drawn_row);
  }
  drawn_rows_.size = words() - drawn_rows_.start;
  draft_places_.start = words();
  for (int64_t draft = std::ssize(works[0].draft_tokens); draft < works[0].drafts; ++draft) {
    int64_t end = 0;
    for (const Work& work : works) {
      end += work.count;
      if (draft < work.drafts) words_.push_back(end - work.drafts + draft);
    }
  }
  draft_places_.size = words() - draft_places_.start;
}

void StepInputs::write_sampler(const std::vector<Work>& works) {
  int64_t count = 0;
  for (const Work& work : works) count += work.draws ? 1 + work.drafts : 0;
  for (Span* span : {&last_tokens_, &seeds_, &offsets_, &top_k_, &temperature_, &top_p_, &min_p_})
    *span = reserve(count);
  int64_t row = 0;
  int64_t end = 0;
  const auto write_float = [&](Span span, float value) {
    std::memcpy(reinterpret_cast<char*>(&words_[span.start]) + sizeof(float) * row, &value,
                sizeof(float));
  };
  for (const Work& work : works) {
    end += work.count;
    if (!work.draws) continue;
    const llm::Request& request = *work.sequence->request;
    for (int64_t back = 1 + work.drafts; back > 0; --back, ++row) {
      words_[last_tokens_.start + row] = end - back;
      // A draw depends on the seed and the position alone, so a recomputed request repeats it.
      words_[seeds_.start + row] = work.sequence->seed;
      words_[offsets_.start + row] = work.start + work.count - back;
      words_[top_k_.start + row] = request.top_k;
      write_float(temperature_, request.temperature);
      write_float(top_p_, request.top_p);
      write_float(min_p_, request.min_p);
    }
  }
}

void StepInputs::send(const at::Tensor& buffer, const at::Tensor& drawn) {
  buffer_ = buffer.narrow(0, 0, words());
  const auto rows = std::span(words_).subspan(drawn_rows_.start, drawn_rows_.size);
  const bool is_run = !rows.empty() && std::ranges::adjacent_find(rows, [](int64_t a, int64_t b) {
                                         return b != a + 1;
                                       }) == rows.end();
  upload(buffer_, words_.data(), is_run ? drawn.narrow(0, rows[0], drawn_rows_.size) : at::Tensor(),
         tokens_.start);
  if (draft_places_.size > 0) tokens().index_copy_(0, view(draft_places_), drawn);
  if (rows.empty() || is_run) return;
  at::Tensor first = view({tokens_.start, drawn_rows_.size});
  at::index_select_out(first, drawn, 0, view(drawn_rows_));
}

Batch StepInputs::batch() const {
  Batch batch{.positions = view(positions_),
              .slots = view(slots_),
              .page_table = view(table_).view({table_rows(), shape.table_width}),
              .lengths = view(lengths_)};
  if (shape.is_ragged()) {
    batch.cu_seqlens_q = view(cu_seqlens_);
    batch.max_queries = shape.max_queries;
  }
  if (attends_by_token_) batch.token_lengths = view(token_lengths_);
  if (window_slots_.size > 0) {
    batch.window_slots = view(window_slots_);
    batch.window_table = view(window_table_).view({table_rows(), shape.table_width});
  }
  if (shape.has_long_rope) batch.long_positions = view(long_positions_);
  if (state_slots_.size > 0) {
    batch.state_slots = view(state_slots_);
    batch.initial_slots = view(initial_slots_);
    batch.checkpoints = view(checkpoints_).view({shape.sequences, 2});
  }
  return batch;
}

LoraBatch StepInputs::lora(const std::function<at::Tensor(const at::Tensor&)>& pick) const {
  LoraBatch lora;
  for (const auto& adapter : adapters) lora.adapters.push_back(&adapter->sites);
  if (shape.has_adapter_ids) lora.ids = pick(view(adapter_ids_));
  return lora;
}

at::Tensor StepInputs::last_of_each(const at::Tensor& per_token) const {
  // They ascend, so their ends show whether they leave a gap.
  const int64_t first = words_[last_tokens_.start];
  if (words_[last_tokens_.start + draws() - 1] - first == draws() - 1)
    return per_token.narrow(0, first, draws());
  return per_token.index_select(0, view(last_tokens_));
}

}  // namespace opkiln::runtime
