// The header's keys that all transformers have.
#pragma once

#include <opkiln/llm/model.h>

#include "runtime/gguf/settings.h"

namespace opkiln::runtime {

// With `layers_differ`, the MLP's size and the KV heads may be lists.
llm::Config read_config(Settings& settings, bool has_experts, bool layers_differ = false);

}  // namespace opkiln::runtime
