// Where each input's elements lie, as the dense output is walked from start to end.
#pragma once

#include <cstdint>

#include "kernels/core/portability.h"

namespace opkiln::kernels::elementwise {

inline constexpr int kMaxInputs = 2;
// Axes that cannot be merged. More would only lengthen every launch's arguments.
inline constexpr int kMaxAxes = 8;

struct Axis {
  int64_t size = 1;
  int64_t strides[kMaxInputs] = {1, 1};  // in elements
};

struct Place {
  int64_t offsets[kMaxInputs];
  int64_t run;  // how many elements, this one included, remain along the innermost axis
};

struct Walk {
  Axis axes[kMaxAxes];  // innermost first
  int rank = 1;

  // Adds the next axis outward, merged with the last if both inputs allow. False if it is full.
  bool extend(const Axis& axis) {
    Axis& last = axes[rank - 1];
    if (axis.size == 1) return true;
    if (last.size == 1) {
      last = axis;
    } else if (axis.strides[0] == last.strides[0] * last.size &&
               axis.strides[1] == last.strides[1] * last.size) {
      last.size *= axis.size;
    } else if (rank < kMaxAxes) {
      axes[rank++] = axis;
    } else {
      return false;
    }
    return true;
  }

  bool is_dense() const { return rank == 1 && axes[0].strides[0] == 1 && axes[0].strides[1] == 1; }

  OPKILN_HOST_DEVICE Place place_of(int64_t index) const {
    Place place{};
    for (int i = 0; i < rank; ++i) {
      const int64_t outer = i + 1 < rank ? index / axes[i].size : 0;
      const int64_t position = index - outer * axes[i].size;
      if (i == 0) place.run = axes[0].size - position;
      place.offsets[0] += position * axes[i].strides[0];
      place.offsets[1] += position * axes[i].strides[1];
      index = outer;
    }
    return place;
  }
};

}  // namespace opkiln::kernels::elementwise
