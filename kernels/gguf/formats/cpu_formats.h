// The formats that have kernels on the CPU alone. Besides what block.h lists, they read with:
//
//   entries(entry)                     a k16 of the 4 words or 2 double words that `entry(row, i)`
//   gives,
//                                      where `row` reads single fields of one row
//   spread(word)                       the low 16 bits, each as the lowest bit of a byte
//   halfword(at)                       a single field of 16 bits
//   from_half(word), from_float(word)  the float16 or float32 that has these bits
#pragma once

#include "kernels/gguf/formats/formats.h"
#include "kernels/gguf/formats/iq1_m.h"
#include "kernels/gguf/formats/iq1_s.h"
#include "kernels/gguf/formats/iq2_s.h"
#include "kernels/gguf/formats/iq2_xs.h"
#include "kernels/gguf/formats/iq2_xxs.h"
#include "kernels/gguf/formats/iq3_s.h"
#include "kernels/gguf/formats/iq3_xxs.h"
#include "kernels/gguf/formats/mxfp4.h"
#include "kernels/gguf/formats/nvfp4.h"
#include "kernels/gguf/formats/q1_0.h"
#include "kernels/gguf/formats/q2_0.h"
#include "kernels/gguf/formats/tq1_0.h"
#include "kernels/gguf/formats/tq2_0.h"

namespace opkiln::kernels::gguf {

template <class... Format>
auto with_cpu_formats(FormatList<Format...>)
    -> FormatList<Format..., IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, MXFP4, NVFP4,
                  TQ1_0, TQ2_0, Q1_0, Q2_0>;

using CpuFormats = decltype(with_cpu_formats(Formats()));

}  // namespace opkiln::kernels::gguf
