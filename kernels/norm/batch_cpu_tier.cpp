#include "kernels/norm/batch_rules.h"
#include "kernels/sweep/cpu.h"

namespace opkiln::kernels::norm {

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const BatchParams& params) {
  dispatch_rule(params, [&]<template <class> class Rule>() { sweep::run<Rule>(params); });
}

}  // namespace opkiln::kernels::norm
