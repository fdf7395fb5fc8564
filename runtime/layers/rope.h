// RoPE's frequencies, with linear, YaRN or Llama 3 scaling.
#pragma once

#include "runtime/gguf/loader.h"

namespace opkiln::runtime {

struct Rope {
  // Reads the `rope.*` keys. `head_dim` counts the values of a head that rotate.
  Rope(Loader& loader, int64_t head_dim, int64_t context, bool is_interleaved,
       bool rounds_yarn_ramp);

  bool is_interleaved;  // whether the pairs that rotate are neighbours
  double base;
  double scale = 1;  // of the rotated queries and keys
  Weight frequencies;
};

}  // namespace opkiln::runtime
