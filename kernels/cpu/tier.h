// Instruction-set tiers. A `cpu_tier.cpp` is compiled once for each, with OPKILN_TIER naming it,
// and defines specialisations for that tier alone. Everything else in such a file stays in an
// anonymous namespace: the linker keeps one copy of an inline function, and might keep AVX-512's.
#pragma once

#include <cstdint>

namespace opkiln::kernels::cpu {

enum class Tier : uint8_t { kBaseline, kAvx2, kAvx512 };

// ATen's own choice, which the environment variable ATEN_CPU_CAPABILITY can lower.
Tier best_tier();

// Returns `body.operator()<tier>()`.
template <class Body>
auto dispatch_tier([[maybe_unused]] Tier tier, Body&& body) {
#ifdef __x86_64__
  if (tier == Tier::kAvx512) return body.template operator()<Tier::kAvx512>();
  if (tier == Tier::kAvx2) return body.template operator()<Tier::kAvx2>();
#endif
  return body.template operator()<Tier::kBaseline>();
}

}  // namespace opkiln::kernels::cpu
