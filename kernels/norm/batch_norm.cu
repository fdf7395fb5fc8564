// The sweep's kernels with the rules of batch norm.

#include "kernels/norm/batch_rules.h"
#include "kernels/sweep/launch.cuh"

namespace opkiln::kernels::norm {

int64_t cuda_workspace_bytes(const BatchParams& params) {
  return dispatch_rule(params, [&]<template <class> class Rule>() {
    return sweep::workspace_bytes(params.operands, Rule<float>::kTraits, current_gpu());
  });
}

void run_cuda(const BatchParams& params, Stream stream) {
  dispatch_rule(params, [&]<template <class> class Rule>() {
    sweep::launch<Rule>(params, "batch norm", stream);
  });
}

}  // namespace opkiln::kernels::norm
