// Schemas and public functions of the sampling operators.
//
// A random operator has no kernel. It draws seeds from torch's generator and calls a pure
// seeded one, so torch.compile, export and CUDA graphs treat it as they treat randint. Only
// an eager call on a GPU leaves the draw to the kernel.

#include "ops/sampling.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/full.h>
#include <opkiln/sampling.h>

#include "registration/library.h"

namespace opkiln {

using at::Tensor;
using ops::MaybeGenerator;
using ops::MaybeTensor;
using registration::call;
using Draw = std::tuple<Tensor, Tensor>;

namespace registration {
namespace {

Tensor draw_from_probs(ops::Operator op, const Tensor& probs, const ops::Filters& filters,
                       const MaybeGenerator& generator) {
  if (ops::can_draw_directly(probs, filters)) {
    return std::get<0>(
        ops::draw_directly(op, {"probs", probs}, filters, generator, /*from_probs=*/true));
  }
  const Tensor seed = ops::draw_seeds(op, {"probs", probs}, filters, generator);
  return sample_tokens_seeded(probs, seed, {}, {}, filters.top_k, filters.top_p, {},
                              /*from_probs=*/true);
}

Tensor draw_top_k(const Tensor& probs, const Tensor& top_k, const MaybeGenerator& generator) {
  return draw_from_probs({"top_k_sampling_from_probs"}, probs, {.top_k = top_k}, generator);
}

Tensor draw_top_p(const Tensor& probs, const Tensor& top_p, const MaybeGenerator& generator) {
  return draw_from_probs({"top_p_sampling_from_probs"}, probs, {.top_p = top_p}, generator);
}

Draw draw_from_logits(const Tensor& logits, const MaybeTensor& temperature,
                      const MaybeTensor& top_k, const MaybeTensor& top_p, const MaybeTensor& min_p,
                      const MaybeGenerator& generator) {
  const ops::Operator op{"sample"};
  const ops::Filters filters{temperature, top_k, top_p, min_p};
  if (ops::can_draw_directly(logits, filters))
    return ops::draw_directly(op, {"logits", logits}, filters, generator, /*from_probs=*/false);
  const Tensor seed = ops::draw_seeds(op, {"logits", logits}, filters, generator);
  return sample_seeded(logits, seed, {}, temperature, top_k, top_p, min_p);
}

// Without the tag torch.compile would merge two calls into one, and without the conservative alias
// analysis TorchScript would.
template <auto kComposite>
void define_random(torch::Library& library, const char* schema_text) {
  library.def(torch::schema(schema_text, c10::AliasAnalysisKind::CONSERVATIVE),
              TORCH_FN(*kComposite),
              {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
}

// Results never require gradients, whatever the scores do.
void without_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

void register_sampling(torch::Library& library) {
  define_random<draw_top_k>(library,
                            "top_k_sampling_from_probs(Tensor probs, Tensor top_k, *, Generator? "
                            "generator=None) -> Tensor");
  define_random<draw_top_p>(library,
                            "top_p_sampling_from_probs(Tensor probs, Tensor top_p, *, Generator? "
                            "generator=None) -> Tensor");
  define_random<draw_from_logits>(
      library,
      "sample(Tensor logits, Tensor? temperature=None, Tensor? top_k=None, Tensor? top_p=None, "
      "Tensor? min_p=None, *, Generator? generator=None) -> (Tensor tokens, Tensor logprobs)");

  define<ops::sample_seeded>(
      library,
      "sample_seeded(Tensor scores, Tensor seed, Tensor? offset=None, Tensor? temperature=None, "
      "Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, *, bool from_probs=False) "
      "-> (Tensor tokens, Tensor logprobs)",
      torch::CppFunction::makeFromBoxedFunction<without_gradients>());
  define<ops::sample_tokens_seeded>(library,
                                    "sample_tokens_seeded(Tensor scores, Tensor seed, Tensor? "
                                    "offset=None, Tensor? temperature=None, "
                                    "Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, "
                                    "*, bool from_probs=False) -> Tensor",
                                    torch::CppFunction::makeFromBoxedFunction<without_gradients>());
  define<ops::filter_logits>(
      library,
      "filter_logits(Tensor logits, Tensor? temperature=None, Tensor? top_k=None, "
      "Tensor? top_p=None, Tensor? min_p=None) -> Tensor",
      torch::CppFunction::makeFromBoxedFunction<without_gradients>());
}

}  // namespace registration

MaybeTensor PerRow::as_floats(at::Device device) const {
  const auto* number = std::get_if<at::Scalar>(&value_);
  if (number == nullptr) return std::get<MaybeTensor>(value_);
  return at::full({1}, *number, at::dtype(at::kFloat).device(device));
}

// A fraction stays one, so that the operator refuses it by name.
MaybeTensor PerRow::as_integers(at::Device device) const {
  const auto* number = std::get_if<at::Scalar>(&value_);
  if (number == nullptr || number->isFloatingPoint()) return as_floats(device);
  return at::full({1}, *number, at::dtype(at::kLong).device(device));
}

Tensor top_k_sampling_from_probs(const Tensor& probs, const PerRow& top_k,
                                 const MaybeGenerator& generator) {
  return call<registration::draw_top_k>("opkiln::top_k_sampling_from_probs", probs,
                                        top_k.as_integers(probs.device()).value_or(Tensor()),
                                        generator);
}

Tensor top_p_sampling_from_probs(const Tensor& probs, const PerRow& top_p,
                                 const MaybeGenerator& generator) {
  return call<registration::draw_top_p>("opkiln::top_p_sampling_from_probs", probs,
                                        top_p.as_floats(probs.device()).value_or(Tensor()),
                                        generator);
}

Draw sample(const Tensor& logits, const PerRow& temperature, const PerRow& top_k,
            const PerRow& top_p, const PerRow& min_p, const MaybeGenerator& generator) {
  const at::Device device = logits.device();
  return call<registration::draw_from_logits>(
      "opkiln::sample", logits, temperature.as_floats(device), top_k.as_integers(device),
      top_p.as_floats(device), min_p.as_floats(device), generator);
}

Draw sample_seeded(const Tensor& scores, const Tensor& seed, const PerRow& offset,
                   const PerRow& temperature, const PerRow& top_k, const PerRow& top_p,
                   const PerRow& min_p, bool from_probs) {
  const at::Device device = scores.device();
  return call<ops::sample_seeded>("opkiln::sample_seeded", scores, seed, offset.as_integers(device),
                                  temperature.as_floats(device), top_k.as_integers(device),
                                  top_p.as_floats(device), min_p.as_floats(device), from_probs);
}

Tensor sample_tokens_seeded(const Tensor& scores, const Tensor& seed, const PerRow& offset,
                            const PerRow& temperature, const PerRow& top_k, const PerRow& top_p,
                            const PerRow& min_p, bool from_probs) {
  const at::Device device = scores.device();
  return call<ops::sample_tokens_seeded>("opkiln::sample_tokens_seeded", scores, seed,
                                         offset.as_integers(device), temperature.as_floats(device),
                                         top_k.as_integers(device), top_p.as_floats(device),
                                         min_p.as_floats(device), from_probs);
}

Tensor filter_logits(const Tensor& logits, const PerRow& temperature, const PerRow& top_k,
                     const PerRow& top_p, const PerRow& min_p) {
  const at::Device device = logits.device();
  return call<ops::filter_logits>("opkiln::filter_logits", logits, temperature.as_floats(device),
                                  top_k.as_integers(device), top_p.as_floats(device),
                                  min_p.as_floats(device));
}

}  // namespace opkiln
