#include "runtime/models/drafters.h"

#include <filesystem>

namespace opkiln {
namespace runtime {
namespace {

llm::Model load_head(const llm::Model& model, std::shared_ptr<const Network> head,
                     const gguf::File& file) {
  llm::Model::Parts parts = model.parts();
  const at::TensorOptions like = at::dtype(model.dtype()).device(model.device());
  for (const Recipe& recipe : std::span(head->recipes).subspan(parts.weights.size())) {
    for (const std::string& source : recipe.sources)
      check_has_kernels(file.path(), source, recipe.type);
    parts.weights.push_back(recipe.make(file, like));
  }
  parts.network = std::move(head);
  return llm::Model(std::move(parts));
}

}  // namespace

std::optional<llm::Model> own_mtp_head(const llm::Model& model) {
  const llm::Model::Parts& parts = model.parts();
  if (!parts.network->mtp_head || !std::filesystem::exists(parts.path)) return std::nullopt;
  const gguf::File file(parts.path);
  if (Settings::of(file).to_text() != parts.network->description) return std::nullopt;
  return load_head(model, parts.network->mtp_head, file);
}

void check_drafter(const llm::Model& model, const llm::Model& drafter) {
  TORCH_CHECK_VALUE(drafter.device() == model.device() && drafter.dtype() == model.dtype(),
                    "the draft must have the model's device and dtype, ", model.device(), " and ",
                    model.dtype(), ", but has ", drafter.device(), " and ", drafter.dtype());
  if (as_mtp_head(drafter) != nullptr) {
    TORCH_CHECK_VALUE(drafter.parts().weights[0].is_same(model.parts().weights[0]),
                      "the draft is an MTP head that was loaded for another model");
    return;
  }
  // Sizes of one family pad their vocabularies differently, and name their spare tokens so.
  constexpr int64_t kMaxPadding = 512;
  const llm::Vocabulary& ours = model.vocabulary();
  const llm::Vocabulary& theirs = drafter.vocabulary();
  TORCH_CHECK_VALUE(
      std::abs(model.config().vocabulary - drafter.config().vocabulary) <= kMaxPadding,
      "the draft must have the model's vocabulary of ", grouped(model.config().vocabulary),
      " tokens, but has ", grouped(drafter.config().vocabulary));
  for (size_t token = 0; token < std::min(ours.pieces.size(), theirs.pieces.size()); ++token) {
    const std::string& own = ours.pieces[token];
    const std::string& other = theirs.pieces[token];
    TORCH_CHECK_VALUE(own == other || own.empty() || other.empty(),
                      "the draft must have the model's vocabulary, but its token ", token, " is ",
                      in_quotes(other), ", not ", in_quotes(own));
  }
}

}  // namespace runtime

llm::Model llm::Model::load_draft(const std::string& path) const {
  const gguf::File file(path);
  runtime::Settings settings = runtime::Settings::of(file);
  const bool is_head = settings.count("nextn_predict_layers", 0) > 0 &&
                       !settings.has_tensor(runtime::stored_name(0, "attn_norm.weight"));
  if (!is_head) return load(path, device(), dtype());
  if (settings.architecture() != config().architecture)
    settings.refuse(" is an MTP head for ", settings.architecture(), ", not for ",
                    config().architecture);
  return runtime::load_head(*this, runtime::mtp_head_of(*parts().network, std::move(settings)),
                            file);
}

}  // namespace opkiln
