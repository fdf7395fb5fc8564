// Entry points of the elementwise kernels: out[i] = function(first[i], second[i]).
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"
#include "kernels/elementwise/plan.h"

namespace opkiln::kernels::elementwise {

// The derivatives take (gradient, x); sigmoid's takes (gradient, sigmoid(x)).
enum class Function : uint8_t {
  kAdd,
  kMultiply,
  kRelu,
  kReluBackward,
  kSigmoid,
  kSigmoidBackward,
  kGelu,
  kGeluBackward,
  kGeluDoubleBackward,
  kTanhGelu,
  kTanhGeluBackward,
  kTanhGeluDoubleBackward,
  kSiluMultiply,
  kSiluBackward,
  kTanhGeluMultiply,
  kClampedSwiglu,
  kSigmoidMultiply,
  kCount,
};

struct Params {
  Function function;
  DType dtype;                     // of all three
  int64_t count;                   // positive
  void* out;                       // dense and 16-byte aligned
  const void* inputs[kMaxInputs];  // a function of one input ignores the second
  Walk walk;
};

void run_cpu(const Params& params);
void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::elementwise
