#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace opkiln::kernels::cpu {

// at::parallel_for over tasks of about `cost` elements each. It is out of line, so that files which
// are compiled once per tier may call it.
void parallel_for(int64_t tasks, int64_t cost, c10::function_ref<void(int64_t, int64_t)> body);

int thread_count();

}  // namespace opkiln::kernels::cpu
