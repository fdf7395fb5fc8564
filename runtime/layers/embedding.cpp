#include "runtime/layers/embedding.h"

#include <opkiln/gguf.h>

namespace opkiln::runtime {
namespace {

Product load_table(Loader& loader, const std::string& name, const StoredTensor& table) {
  return {loader.packed(name + ".weight", {table}), table.type};
}

Linear load_output(Loader& loader, const llm::Config& config, Product tied) {
  Settings& settings = loader.settings;
  if (settings.has_tensor("output.weight"))
    return {loader, "head", Matrix(loader, "output", config.vocabulary, config.width)};
  if (settings.has_tensor("output.bias"))
    tied.bias = loader.bias("head.bias", {settings.use("output.bias", {config.vocabulary})});
  const Matrix matrix({"output.weight", tied.type, {config.vocabulary, config.width}});
  return {tied, LoraSite(loader, {matrix})};
}

}  // namespace

Embedding::Embedding(Loader& loader, const std::string& name, const std::string& stored,
                     const Shape& shape, double scale)
    : table_(load_table(loader, name, loader.settings.use(stored + ".weight", shape))),
      scale_(scale) {}

at::Tensor Embedding::operator()(const Pass& pass, const at::Tensor& tokens) const {
  const at::Tensor rows = gguf_embedding(tokens, pass[table_.weight], table_.type, pass.dtype);
  return scale_ == 1 ? rows : rows.mul(scale_);
}

Head::Head(Loader& loader, const llm::Config& config, const Embedding& embedding, double softcap)
    : norm_{loader.floats("output_norm", "output_norm.weight", {config.width}), config.epsilon},
      output_(load_output(loader, config, embedding.table())),
      softcap_(softcap) {}

at::Tensor Head::logits(const Pass& pass, const at::Tensor& states) const {
  at::Tensor logits = output_(pass, states);
  if (softcap_ == 0) return logits;
  return logits.to(at::kFloat).div_(softcap_).tanh_().mul_(softcap_).to(pass.dtype);
}

}  // namespace opkiln::runtime
