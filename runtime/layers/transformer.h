// The usual decoder-only transformer: an embedding, blocks of attention (or a gated delta net) and
// an MLP (or experts) with a norm before each, a last norm, and a head that may be the embedding.
#pragma once

#include <variant>

#include "runtime/layers/attention.h"
#include "runtime/layers/delta_net.h"
#include "runtime/layers/embedding.h"
#include "runtime/layers/moe.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {

struct TransformerOptions {
  RopeOptions rope;
  bool has_window_rope = false;  // whether windowed layers have a RoPE of their own
  AttentionOptions attention;
  std::function<bool(int layer)> is_windowed = [](int) { return true; };  // if there is a window
  std::function<bool(int layer)> is_recurrent = [](int) { return false; };
  // A query at position p is multiplied by 1 + temperature * ln(1 + floor(p / temperature_length)).
  double temperature = 0;
  int64_t temperature_length = 1;
  std::string mlp_norm = "ffn_norm";
  MlpOptions mlp;
  std::optional<ExpertOptions> experts;
  bool scales_embedding = false;  // by sqrt(width)
  double logit_softcap = 0;
  bool takes_mtp_head = false;
  int64_t mtp_blocks = 0;  // the file's last blocks, of which the first is its MTP head
};

struct Block {
  at::Tensor operator()(const Pass& pass, at::Tensor stream) const;

  std::variant<Attention, DeltaNet> mixer;
  std::variant<Mlp, Moe> mlp;
};

class Transformer : public Network {
 public:
  Transformer(Loader& loader, const TransformerOptions& options);

  at::Tensor states(const Pass& given, const at::Tensor& tokens) const override;
  at::Tensor logits(const Pass& pass, const at::Tensor& states) const override;
  std::unique_ptr<Network> make_mtp_head(Loader& loader) const override;

 private:
  Block load_block(Loader& loader, int layer, decltype(Block::mixer) mixer) const;

  TransformerOptions options_;  // whose functions are for the constructor alone
  Rope rope_;
  std::optional<Embedding> embedding_;
  std::vector<Block> blocks_;
  std::optional<Head> head_;
};

}  // namespace opkiln::runtime
