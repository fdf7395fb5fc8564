// The whole network as one composite operator, under llm.Decoder. Tracers see the operators that it
// calls, so the module compiles and exports.

#include <ATen/ops/arange.h>

#include <mutex>

#include "runtime/bindings/bindings.h"

namespace opkiln::runtime {
namespace {

using at::Tensor;

constexpr const char* kDecoder = "opkiln: the decoder's ";

SharedNetwork described_network(std::string_view description) {
  constexpr size_t kMaxKept = 16;
  static std::mutex mutex;
  static std::map<std::string, SharedNetwork, std::less<>> kept;
  const std::lock_guard lock(mutex);
  if (const auto found = kept.find(description); found != kept.end()) return found->second;
  if (kept.size() == kMaxKept) kept.clear();
  SharedNetwork network = reading([&] { return network_of(Settings::from_text(description)); });
  return kept[std::string(description)] = std::move(network);
}

void check_inputs(const Tensor& tokens, const Tensor& starts, const Tensor& page_table) {
  TORCH_CHECK(tokens.dim() == 2 && starts.dim() == 1 && page_table.dim() == 2, kDecoder,
              "tokens, starts and page_table must be [batch, length], [batch] and [batch, pages], "
              "but have shapes ",
              tokens.sym_sizes(), ", ", starts.sym_sizes(), " and ", page_table.sym_sizes());
  const c10::SymInt batch = tokens.sym_size(0);
  TORCH_SYM_CHECK(starts.sym_size(0).sym_eq(batch) & page_table.sym_size(0).sym_eq(batch), kDecoder,
                  "starts and page_table must have a row for each of the ", batch,
                  " of tokens, but have shapes ", starts.sym_sizes(), " and ",
                  page_table.sym_sizes());
  TORCH_SYM_CHECK(batch.sym_gt(0) & tokens.sym_size(1).sym_gt(0) & page_table.sym_size(1).sym_gt(0),
                  kDecoder, "tokens and page_table must not be empty, but have shapes ",
                  tokens.sym_sizes(), " and ", page_table.sym_sizes());
  TORCH_CHECK(!starts.is_floating_point() && !page_table.is_floating_point(), kDecoder,
              "starts and page_table must be integers");
}

// A row that starts below 0 or ends past its table stores nothing, and attention makes it NaN.
Batch batch_of(const Tensor& starts, const c10::SymInt& length, const Tensor& page_table,
               const c10::SymInt& page_size, bool has_states) {
  const Tensor is_bad =
      starts.lt(0).logical_or(starts.gt(page_table.sym_size(1) * page_size - length));
  const Tensor positions =
      starts.masked_fill(is_bad, 0).unsqueeze(1).add(at::arange(length, starts.options()));
  const Tensor columns = positions.div(page_size, "floor").masked_fill(is_bad.unsqueeze(1), 0);
  const Tensor pages = page_table.gather(1, columns).to(at::kLong).clamp(-1, INT32_MAX);
  const Tensor slots = pages.mul(page_size).add(positions.remainder(page_size));
  Batch batch{.positions = positions.flatten(),
              .slots = slots.masked_fill(is_bad.unsqueeze(1), -1).flatten(),
              .page_table = page_table,
              .lengths = starts.add(length).masked_fill(is_bad, -1)};
  if (has_states) {
    const Tensor rows = at::arange(starts.sym_size(0), starts.options());
    batch.state_slots = rows.masked_fill(is_bad, -1);
    batch.initial_slots = rows.masked_fill(starts.eq(0), -1);
  }
  return batch;
}

Tensor decoder(std::string_view description, at::TensorList weights, at::TensorList caches,
               const Tensor& tokens, const Tensor& starts, const Tensor& page_table) {
  const SharedNetwork network = described_network(description);
  TORCH_CHECK(weights.size() == network->recipes.size(), kDecoder, "weights must be ",
              network->recipes.size(), " tensors, but are ", weights.size());
  const size_t paged = 2 * network->caches.size();
  const size_t recurrent = network->state_shapes.size();
  TORCH_CHECK(caches.size() == paged + recurrent && caches[0].dim() == 4, kDecoder,
              "caches must be the ", paged + recurrent, " tensors of new_caches");
  check_inputs(tokens, starts, page_table);
  if (recurrent > 0) {
    TORCH_SYM_CHECK(tokens.sym_size(0).sym_le(caches.back().sym_size(0)), kDecoder,
                    "caches have the state of ", caches.back().sym_size(0),
                    " sequences, but tokens has ", tokens.sym_size(0), " rows");
  }
  const c10::SymInt length = tokens.sym_size(1);
  Pass pass{
      weights, caches[0].scalar_type(), caches.slice(0, paged), caches.slice(paged),
      batch_of(starts.to(at::kLong), length, page_table, caches[0].sym_size(1), recurrent > 0)};
  if (const std::optional<int64_t> longest = network->config.short_context) {
    // All keys of a sequence need the same factors. Its length and its page table may grow, so it
    // is the size of the caches that decides.
    const Tensor& positions = pass.batch.positions;
    const Tensor room = positions.new_zeros({}).add(caches[0].sym_size(0) * caches[0].sym_size(1));
    pass.batch.long_positions = positions.mul(room.gt(*longest));
  }
  const Tensor states = network->states(pass, tokens.flatten());
  return network->logits(
      pass, states.view_symint({tokens.sym_size(0), length, states.sym_size(1)}).select(1, -1));
}

}  // namespace

void define_decoder(torch::Library& library) {
  library.def(
      "_decoder(str description, Tensor[] weights, Tensor(a!)[] caches, Tensor tokens, "
      "Tensor starts, Tensor page_table) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.impl("_decoder",
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(decoder)));
}

}  // namespace opkiln::runtime
