// Operators that run in autocast's lower precision, as torch's own products do.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace opkiln::registration {

// While one lives autocast is off, so that the operator can be called again with cast arguments.
class LowerPrecision {
 public:
  explicit LowerPrecision(c10::DeviceType device)
      : device_(device), once_(at::autocast::get_autocast_dispatch_key_from_device_type(device)) {}

  // Casts a floating-point tensor that is not float64, and leaves any other argument alone.
  template <class Argument>
  Argument operator()(const Argument& argument) const {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device_), argument, device_);
  }

 private:
  c10::DeviceType device_;
  c10::impl::ExcludeDispatchKeyGuard once_;
};

template <c10::DeviceType kDevice, auto kOperator, class Signature = decltype(kOperator)>
struct InLowerPrecision;

template <c10::DeviceType kDevice, auto kOperator, class... Arguments>
struct InLowerPrecision<kDevice, kOperator, at::Tensor (*)(Arguments...)> {
  static at::Tensor call(Arguments... arguments) {
    const LowerPrecision cast(kDevice);
    return kOperator(cast(arguments)...);
  }
};

// For an operator whose tensors are all cast.
template <auto kOperator>
void cast_under_autocast(torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(c10::DispatchKey::AutocastCPU,
                                     &InLowerPrecision<at::kCPU, kOperator>::call));
  library.impl(name, torch::dispatch(c10::DispatchKey::AutocastCUDA,
                                     &InLowerPrecision<at::kCUDA, kOperator>::call));
}

}  // namespace opkiln::registration
