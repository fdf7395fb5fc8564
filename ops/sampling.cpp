#include "ops/sampling.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include "kernels/sampling/sampling.h"
#include "ops/backend.h"

#if OPKILN_WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace opkiln::ops {
namespace {

using at::Tensor;
namespace sampling = kernels::sampling;

bool is_given(const MaybeTensor& setting) { return setting.has_value() && setting->defined(); }

void check_per_row(Operator op, Named setting, Named scores) {
  check_same_device(op, setting, scores);
  const c10::SymInt batch = scores.tensor.sym_size(0);
  if (TORCH_GUARD_OR_FALSE(setting.tensor.sym_numel().sym_eq(1))) return;
  TORCH_SYM_CHECK(setting.tensor.dim() == 1 ? setting.tensor.sym_size(0).sym_eq(batch) : false, op,
                  setting.name, " must have one element or shape [", batch, "], but has shape ",
                  setting.tensor.sym_sizes());
}

void check_float_setting(Operator op, const char* name, const MaybeTensor& setting, Named scores) {
  if (!is_given(setting)) return;
  check_float_or_double(op, name, setting->scalar_type());
  check_per_row(op, {name, *setting}, scores);
}

void check_integer_setting(Operator op, const char* name, const MaybeTensor& setting,
                           Named scores) {
  if (!is_given(setting)) return;
  check_index(op, name, *setting);
  check_per_row(op, {name, *setting}, scores);
}

void check_rows(Operator op, Named scores, const Filters& filters) {
  check_rank(op, scores.name, scores.tensor, 2, "[batch, vocabulary]");
  check_float(op, scores.name, scores.tensor);
  // A symbolic size is checked when the real call comes; a bound on it would upset torch.export.
  const int64_t vocabulary = scores.tensor.sym_size(1).maybe_as_int().value_or(0);
  TORCH_CHECK(vocabulary <= sampling::kMaxVocabulary, op, scores.name, " must have at most ",
              sampling::kMaxVocabulary, " columns, but has ", vocabulary);
  check_float_setting(op, "temperature", filters.temperature, scores);
  check_integer_setting(op, "top_k", filters.top_k, scores);
  check_float_setting(op, "top_p", filters.top_p, scores);
  check_float_setting(op, "min_p", filters.min_p, scores);
}

int64_t row_stride(const Tensor& setting) { return setting.numel() == 1 ? 0 : setting.stride(0); }

kernels::Indices integers_of(const MaybeTensor& setting) {
  if (!is_given(setting)) return {};
  return {setting->const_data_ptr(), row_stride(*setting), setting->scalar_type() == at::kLong};
}

// `params` comes with its outputs. The rest is filled in here, where any copies are alive.
void run(sampling::Params params, const Tensor& given_scores, const Filters& filters) {
  c10::SmallVector<Tensor, 3> floats;
  const auto floats_of = [&](const MaybeTensor& setting) -> sampling::RowFloats {
    if (!is_given(setting)) return {};
    floats.push_back(setting->scalar_type() == at::kFloat ? *setting : setting->to(at::kFloat));
    return {floats.back().const_data_ptr<float>(), row_stride(floats.back())};
  };
  const Tensor scores = given_scores.stride(1) == 1 ? given_scores : given_scores.contiguous();

  params.scores = scores.const_data_ptr();
  params.dtype = dtype_of(scores);
  params.batch = scores.size(0);
  params.vocabulary = static_cast<int32_t>(scores.size(1));
  params.row_stride = scores.stride(0);
  params.temperature = floats_of(filters.temperature);
  params.top_k = integers_of(filters.top_k);
  params.top_p = floats_of(filters.top_p);
  params.min_p = floats_of(filters.min_p);
  run_on(scores.device(), params);
}

// `params` comes with the source of its seeds.
std::tuple<Tensor, Tensor> draw_checked(sampling::Params params, const Tensor& scores,
                                        const Filters& filters, bool with_logprobs) {
  const c10::SymInt batch = scores.sym_size(0);
  Tensor tokens = at::empty_symint(batch, scores.options().dtype(at::kLong));
  Tensor logprobs =
      with_logprobs ? at::empty_symint(batch, scores.options().dtype(at::kFloat)) : Tensor();
  if (has_work(tokens)) {
    params.tokens = tokens.mutable_data_ptr<int64_t>();
    params.logprobs = with_logprobs ? logprobs.mutable_data_ptr<float>() : nullptr;
    run(params, scores, filters);
  }
  return {tokens, logprobs};
}

std::tuple<Tensor, Tensor> draw(Operator op, const Tensor& scores, const Tensor& seed,
                                const MaybeTensor& offset, const Filters& filters, bool from_probs,
                                bool with_logprobs) {
  const Named rows{"scores", scores};
  check_rows(op, rows, filters);
  const c10::SymInt batch = scores.sym_size(0);
  check_index(op, "seed", seed);
  check_same_device(op, {"seed", seed}, rows);
  TORCH_SYM_CHECK(seed.dim() == 1 ? seed.sym_size(0).sym_eq(batch) : false, op,
                  "seed must have shape [", batch, "], one for each row, but has shape ",
                  seed.sym_sizes());
  check_integer_setting(op, "offset", offset, rows);
  if (scores.is_meta()) return draw_checked({}, scores, filters, with_logprobs);
  return draw_checked(
      {.from_probs = from_probs, .seed = integers_of(seed), .offset = integers_of(offset)}, scores,
      filters, with_logprobs);
}

bool is_given(const MaybeGenerator& generator) {
  return generator.has_value() && generator->defined();
}

void check_random(Operator op, Named scores, const Filters& filters,
                  const MaybeGenerator& generator) {
  check_rows(op, scores, filters);
  if (!is_given(generator) || scores.tensor.is_meta()) return;
  TORCH_CHECK(generator->device().type() == scores.tensor.device().type(), op,
              "generator must be on the device of ", scores.name, " (", scores.tensor.device(),
              "), but is on ", generator->device());
}

sampling::GeneratorState advance([[maybe_unused]] const MaybeGenerator& generator,
                                 [[maybe_unused]] at::Device device) {
#if OPKILN_WITH_CUDA
  const c10::cuda::CUDAGuard guard(device);
  auto* source = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      generator, at::globalContext().defaultGenerator(device));
  const std::scoped_lock lock(source->mutex_);
  const at::PhiloxCudaState state = source->philox_cuda_state(sampling::GeneratorState::kWordsUsed);
  if (!state.captured_) return {.key = state.seed_.val, .words = state.offset_.val};
  return {.words = state.offset_intragraph_,
          .replay_key = {state.seed_.ptr},
          .replay_words = {state.offset_.ptr}};
#else
  return {};
#endif
}

}  // namespace

Tensor draw_seeds(Operator op, Named scores, const Filters& filters,
                  const MaybeGenerator& generator) {
  check_random(op, scores, filters, generator);
  const c10::SymInt batch = scores.tensor.sym_size(0);
  const at::TensorOptions options = scores.tensor.options().dtype(at::kLong);
  // torch.compile can fuse only the overload that has no generator.
  return is_given(generator) ? at::randint_symint(sampling::kSeedCount, batch, generator, options)
                             : at::randint_symint(sampling::kSeedCount, batch, options);
}

bool can_draw_directly(const Tensor& scores, const Filters& filters) {
  const auto is_plain = [](const MaybeTensor& tensor) {
    return !is_given(tensor) || !(at::isTensorSubclassLike(*tensor) || tensor->is_neg());
  };
  return OPKILN_WITH_CUDA && scores.is_cuda() && is_plain(scores) &&
         is_plain(filters.temperature) && is_plain(filters.top_k) && is_plain(filters.top_p) &&
         is_plain(filters.min_p) && scores.dim() == 2 && scores.size(0) > 0 &&
         scores.size(0) <= sampling::GeneratorState::kMaxRows;
}

std::tuple<Tensor, Tensor> draw_directly(Operator op, Named scores, const Filters& filters,
                                         const MaybeGenerator& generator, bool from_probs) {
  check_random(op, scores, filters, generator);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return draw_checked(
      {.from_probs = from_probs, .generator = advance(generator, scores.tensor.device())},
      scores.tensor, filters, /*with_logprobs=*/!from_probs);
}

std::tuple<Tensor, Tensor> sample_seeded(const Tensor& scores, const Tensor& seed,
                                         const MaybeTensor& offset, const MaybeTensor& temperature,
                                         const MaybeTensor& top_k, const MaybeTensor& top_p,
                                         const MaybeTensor& min_p, bool from_probs) {
  return draw({"sample_seeded"}, scores, seed, offset, {temperature, top_k, top_p, min_p},
              from_probs, /*with_logprobs=*/true);
}

Tensor sample_tokens_seeded(const Tensor& scores, const Tensor& seed, const MaybeTensor& offset,
                            const MaybeTensor& temperature, const MaybeTensor& top_k,
                            const MaybeTensor& top_p, const MaybeTensor& min_p, bool from_probs) {
  return std::get<0>(draw({"sample_tokens_seeded"}, scores, seed, offset,
                          {temperature, top_k, top_p, min_p}, from_probs, /*with_logprobs=*/false));
}

Tensor filter_logits(const Tensor& logits, const MaybeTensor& temperature, const MaybeTensor& top_k,
                     const MaybeTensor& top_p, const MaybeTensor& min_p) {
  const Filters filters{temperature, top_k, top_p, min_p};
  check_rows({"filter_logits"}, {"logits", logits}, filters);
  Tensor filtered = at::empty_symint(logits.sym_sizes(), logits.options().dtype(at::kFloat));
  if (has_work(filtered)) run({.filtered = filtered.mutable_data_ptr<float>()}, logits, filters);
  return filtered;
}

}  // namespace opkiln::ops
