// Operators that write to their arguments, and how they stay right under torch.compile.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "registration/library.h"

namespace opkiln::registration {

// Gives an operator that is already defined the form that tracers see. in_place.cpp says why.
void define_traced_form(torch::Library& library, const char* schema_text);

// `define` for an operator that writes. It has no derivative.
template <auto kImplementation>
void define_in_place(torch::Library& library, const char* schema_text) {
  define<kImplementation>(library, schema_text, torch::autograd::autogradNotImplementedFallback());
  define_traced_form(library, schema_text);
}

}  // namespace opkiln::registration
