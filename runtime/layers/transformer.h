// The usual decoder-only transformer: an embedding, blocks of attention (or a gated delta net) and
// an MLP (or experts) with a norm before each, a last norm, and a head that may be the embedding.
#pragma once

#include <variant>

#include "runtime/layers/attention.h"
#include "runtime/layers/delta_net.h"
#include "runtime/layers/moe.h"
#include "runtime/models/network.h"

namespace opkiln::runtime {

struct TransformerOptions {
  bool has_interleaved_rope = false;
  int64_t rotated_dims = 0;      // of each head; 0 for all
  bool rounds_yarn_ramp = true;  // unless the file says
  AttentionOptions attention;
  std::function<bool(int layer)> is_windowed = [](int) { return true; };  // if there is a window
  std::function<bool(int layer)> is_recurrent = [](int) { return false; };
  std::string mlp_norm = "ffn_norm";
  std::optional<MoeOptions> experts;
  int64_t mtp_blocks = 0;  // the file's last blocks, which predict further tokens and are not read
};

class Transformer : public Network {
 public:
  Transformer(Loader& loader, const TransformerOptions& options);

  at::Tensor states(const Pass& pass, const at::Tensor& tokens) const override;
  at::Tensor logits(const Pass& pass, const at::Tensor& states) const override;

 private:
  struct Block {
    std::variant<Attention, DeltaNet> mixer;
    std::variant<Mlp, Moe> mlp;
  };

  std::optional<Product> embedding_;
  std::vector<Block> blocks_;
  RmsNorm norm_;
  std::optional<Linear> head_;
};

}  // namespace opkiln::runtime
