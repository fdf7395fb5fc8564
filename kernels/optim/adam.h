// Entry points of Adam and AdamW.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/dtype.h"
#include "kernels/core/portability.h"
#include "kernels/cpu/tier.h"

namespace opkiln::kernels::optim {

// A number that the host knows, or that lies in the device's memory.
struct Number {
  enum class Kind : uint8_t { kGiven, kFloat32, kFloat64, kInt32, kInt64 };

  Kind kind;
  double given;
  const void* address;

  template <class S>
  OPKILN_HOST_DEVICE S read() const {
    if (kind == Kind::kFloat32) return *static_cast<const float*>(address);
    if (kind == Kind::kGiven) return static_cast<S>(given);
    if (kind == Kind::kFloat64) return static_cast<S>(*static_cast<const double*>(address));
    if (kind == Kind::kInt32) return static_cast<S>(*static_cast<const int32_t*>(address));
    return static_cast<S>(*static_cast<const int64_t*>(address));
  }
};

// One parameter and its state. The four arrays are dense and in the same order.
struct Slot {
  void* params;
  const void* grads;
  void* m;
  void* v;
  float* steps_taken;  // which the update advances; if null, Params::step counts
  int64_t count;       // may be 0
  uint32_t stream;     // of its rounding noise
};

struct Settings {
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  bool is_decoupled;
  bool maximizes = false;
  bool rounds_stochastically = false;  // what is stored as bfloat16
  uint64_t seed = 0;
};

struct Numbers {
  Number lr;
  Number step{.given = 1};
  Number grad_scale{.given = 1};
  Number found_inf{};
};

struct Params {
  DType dtype;
  bool has_float32_moments;  // beside 16-bit parameters
  std::span<const Slot> slots;
  Settings settings;
  Numbers numbers;
};

void run_cpu(const Params& params);
template <cpu::Tier kTier>
void run_tier(const Params& params);

void run_cuda(const Params& params, Stream stream);

}  // namespace opkiln::kernels::optim
