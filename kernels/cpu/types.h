#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "kernels/core/dtype.h"

namespace opkiln::kernels::cpu {

using Floats = FloatTypes<c10::Half, c10::BFloat16>;

}  // namespace opkiln::kernels::cpu
