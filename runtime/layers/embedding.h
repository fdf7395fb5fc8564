// From tokens to the stream, and from the stream to logits.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/layers/linear.h"

namespace opkiln::runtime {

class Embedding {
 public:
  // The file's `stored`.weight. Its rows are multiplied by `scale`.
  Embedding(Loader& loader, const std::string& name, const std::string& stored, const Shape& shape,
            double scale);

  at::Tensor operator()(const Pass& pass, const at::Tensor& tokens) const;
  const Product& table() const { return table_; }

 private:
  Product table_;
  double scale_;
};

// The last norm, and the file's output matrix or else the embedding's.
class Head {
 public:
  // With a positive `softcap`, a logit x becomes softcap * tanh(x / softcap).
  Head(Loader& loader, const llm::Config& config, const Embedding& embedding, double softcap);

  at::Tensor states(const Pass& pass, const at::Tensor& stream) const {
    return norm_(pass, stream);
  }
  at::Tensor logits(const Pass& pass, const at::Tensor& states) const;

 private:
  RmsNorm norm_;
  Linear output_;
  double softcap_;
};

}  // namespace opkiln::runtime
