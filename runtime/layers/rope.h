// RoPE's frequencies, with linear, YaRN, Llama 3 or LongRoPE scaling.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/gguf/loader.h"

namespace opkiln::runtime {

struct RopeOptions {
  bool is_interleaved = false;   // whether the pairs that rotate are neighbours
  bool may_be_partial = false;   // whether `rope.dimension_count` may be less than a head
  bool rounds_yarn_ramp = true;  // unless the file says
  bool may_be_long = false;      // whether the file may have LongRoPE's factors
};

struct Rope {
  // Reads the `rope.*` keys, and notes the result in `config`.
  static Rope load(Loader& loader, llm::Config& config, const RopeOptions& options);
  // For windowed layers that have a base of their own, and no scaling.
  static Rope load_for_windows(Loader& loader, int64_t head_dim);

  Weight frequencies;
  bool is_interleaved = false;
  // Of the scores, from the factor on rotated values. If only part of a head rotates, it is 1, and
  // `query_scales` has one for each value instead.
  double score_scale = 1;
  Weight query_scales;
  // LongRoPE's long frequencies less `frequencies`. Rotations add up, so the sequences that take
  // the long ones first turn by these, and one batch can hold both kinds.
  Weight long_shifts;
};

// Multimodal RoPE is the plain one on text, unless the file has a section that text does not turn.
void check_rope_sections(Settings& settings);

}  // namespace opkiln::runtime
