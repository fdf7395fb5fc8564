// The list of formats, and the step from a ggml type id to one of them.
#pragma once

#include "kernels/gguf/formats/floats.h"
#include "kernels/gguf/formats/iq1_m.h"
#include "kernels/gguf/formats/iq1_s.h"
#include "kernels/gguf/formats/iq2_s.h"
#include "kernels/gguf/formats/iq2_xs.h"
#include "kernels/gguf/formats/iq2_xxs.h"
#include "kernels/gguf/formats/iq3_s.h"
#include "kernels/gguf/formats/iq3_xxs.h"
#include "kernels/gguf/formats/iq4_nl.h"
#include "kernels/gguf/formats/iq4_xs.h"
#include "kernels/gguf/formats/mxfp4.h"
#include "kernels/gguf/formats/nvfp4.h"
#include "kernels/gguf/formats/q1_0.h"
#include "kernels/gguf/formats/q2_0.h"
#include "kernels/gguf/formats/q2_k.h"
#include "kernels/gguf/formats/q3_k.h"
#include "kernels/gguf/formats/q4_0.h"
#include "kernels/gguf/formats/q4_1.h"
#include "kernels/gguf/formats/q4_k.h"
#include "kernels/gguf/formats/q5_0.h"
#include "kernels/gguf/formats/q5_1.h"
#include "kernels/gguf/formats/q5_k.h"
#include "kernels/gguf/formats/q6_k.h"
#include "kernels/gguf/formats/q8_0.h"
#include "kernels/gguf/formats/tq1_0.h"
#include "kernels/gguf/formats/tq2_0.h"

namespace opkiln::kernels::gguf {

template <class... Format>
struct FormatList {
  static bool has(int64_t id) { return ((id == Format::kId) || ...); }

  // Calls `body.operator()<Format>()` for the format with this id, if there is one.
  template <class Body>
  static void dispatch(int64_t id, Body&& body) {
    ((id == Format::kId ? body.template operator()<Format>() : void()), ...);
  }
};

// kernels/CMakeLists.txt reads this list, and makes CUDA sources for each format in it.
using Formats = FormatList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M,
                           IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, MXFP4, NVFP4,
                           TQ1_0, TQ2_0, Q1_0, Q2_0, F32, F16, BF16, F8_E4M3>;

}  // namespace opkiln::kernels::gguf
