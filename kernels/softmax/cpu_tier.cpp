#include "kernels/softmax/rules.h"
#include "kernels/sweep/cpu.h"

namespace opkiln::kernels::softmax {

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const Params& params) {
  dispatch_rule(params, [&]<template <class> class Rule>() { sweep::run<Rule>(params); });
}

}  // namespace opkiln::kernels::softmax
