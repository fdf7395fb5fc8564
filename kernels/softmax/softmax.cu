// The sweep's kernels with the rules of softmax.

#include "kernels/softmax/rules.h"
#include "kernels/sweep/launch.cuh"

namespace opkiln::kernels::softmax {

int64_t cuda_workspace_bytes(const Params& params) {
  return dispatch_rule(params, [&]<template <class> class Rule>() {
    return sweep::workspace_bytes(params.operands, Rule<float>::kTraits, current_gpu());
  });
}

void run_cuda(const Params& params, Stream stream) {
  dispatch_rule(params, [&]<template <class> class Rule>() {
    sweep::launch<Rule>(params, "softmax", stream);
  });
}

}  // namespace opkiln::kernels::softmax
