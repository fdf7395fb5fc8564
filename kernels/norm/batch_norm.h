// Entry points of batch norm and its derivatives. A line of the sweep is a channel.
#pragma once

#include <cstdint>

#include "kernels/cpu/tier.h"
#include "kernels/sweep/sweep.h"

namespace opkiln::kernels::norm {

// A value for each channel, stored as the input is or as it is computed. Absent ones are 0.
struct PerChannel {
  const void* data;
  int64_t stride;
  bool is_as_input;

  template <class T>
  OPKILN_HOST_DEVICE Compute<T> at(int64_t channel) const {
    if (data == nullptr) return 0;
    return is_as_input ? Compute<T>(static_cast<const T*>(data)[channel * stride])
                       : static_cast<const Compute<T>*>(data)[channel * stride];
  }
};

enum class Mode : uint8_t { kInfer, kTrain, kInferBackward, kTrainBackward };

struct BatchParams {
  sweep::Operands operands;
  Mode mode;
  double epsilon;
  PerChannel gamma;
  PerChannel beta;
  PerChannel mean;
  PerChannel variance;
  PerChannel grad_mean;
  PerChannel grad_variance;
  // Dense, of the computed type: the mean and variance, or the gradients of gamma and beta.
  void* results[2];
  void* workspace;
};

void run_cpu(const BatchParams& params);
template <cpu::Tier kTier>
void run_tier(const BatchParams& params);

int64_t cuda_workspace_bytes(const BatchParams& params);
void run_cuda(const BatchParams& params, Stream stream);

}  // namespace opkiln::kernels::norm
