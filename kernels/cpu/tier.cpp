#include "kernels/cpu/tier.h"

#include <ATen/Version.h>

#include <string>

namespace opkiln::kernels::cpu {

Tier best_tier() {
  static const Tier tier = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Tier::kAvx512 : name == "AVX2" ? Tier::kAvx2 : Tier::kBaseline;
  }();
  return tier;
}

}  // namespace opkiln::kernels::cpu
