#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"
#include "kernels/cpu/vectors.h"
#include "kernels/pooling/pooling.h"

namespace opkiln::kernels::pooling {
namespace {

constexpr int kTile = 256;

template <class T>
void narrow(T* to, const Compute<T>* from, int64_t count) {
  constexpr int kLanes = cpu::Vector<T>::size();
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) cpu::store(to + i, cpu::load(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

// The maxima of neighbouring outputs, in loops that the compiler vectorizes.
template <class T>
struct Maxima {
  using S = Compute<T>;

  void reset(int lane, int index) {
    best[lane] = -std::numeric_limits<S>::infinity();
    where[lane] = index;
  }

  // Lane first + i sees x[i * step], whose index is index + i * index_step.
  OPKILN_HOST_DEVICE void take(int first, int count, const T* x, int64_t step, int index,
                               int index_step) {
    for (int i = 0; i < count; ++i) {
      const S value = x[i * step];
      const bool wins = replaces(value, best[first + i]);
      const int kept = where[first + i];
      const int own = index + i * index_step;
      best[first + i] = wins ? value : best[first + i];
      where[first + i] = wins ? own : kept;
    }
  }

  void store(const Params& params, int64_t offset, int count) const {
    narrow(static_cast<T*>(params.to) + offset, best, count);
    std::copy_n(where, count, params.indices + offset);
  }

  S best[kTile];
  int where[kTile];
};

// Depth 1: the lanes are neighbouring windows.
template <class T>
void pool_flat_row(const Params& params, const T* image, int row, int64_t offset) {
  const Axis rows = params.rows;
  const Axis columns = params.columns;
  const int stride = columns.stride;
  Maxima<T> maxima;
  for (int left = 0; left < columns.windows; left += kTile) {
    const int right = min(left + kTile, columns.windows);
    for (int i = left; i < right; ++i) {
      maxima.reset(i - left, rows.begin(row) * columns.size + columns.begin(i));
    }
    for (int h = rows.begin(row); h < rows.end(row); ++h) {
      for (int tap = 0; tap < columns.kernel; ++tap) {
        const int shift = columns.pad - tap;
        if (columns.size + shift <= 0) break;
        const int first = max(left, (max(shift, 0) + stride - 1) / columns.stride);
        const int count = min(right, (columns.size + shift - 1) / columns.stride + 1) - first;
        if (count <= 0) continue;
        const int index = h * columns.size + (first * stride - shift);
        if (stride == 2) {  // A known stride lets the loads be vectors too.
          maxima.take(first - left, count, image + index, 2, index, 2);
        } else {
          maxima.take(first - left, count, image + index, stride, index, stride);
        }
      }
    }
    maxima.store(params, offset + left, right - left);
  }
}

// The lanes are neighbouring channels.
template <class T>
void pool_deep_row(const Params& params, const T* image, int row, int64_t offset) {
  const Axis rows = params.rows;
  const Axis columns = params.columns;
  const int64_t depth = params.depth;
  Maxima<T> maxima;
  for (int column = 0; column < columns.windows; ++column) {
    for (int front = 0; front < depth; front += kTile) {
      const int count = min(kTile, params.depth - front);
      const int corner = rows.begin(row) * columns.size + columns.begin(column);
      for (int lane = 0; lane < count; ++lane) maxima.reset(lane, corner);
      for (int h = rows.begin(row); h < rows.end(row); ++h) {
        for (int w = columns.begin(column); w < columns.end(column); ++w) {
          const int index = h * columns.size + w;
          maxima.take(0, count, image + index * depth + front, 1, index, 0);
        }
      }
      maxima.store(params, offset + column * depth + front, count);
    }
  }
}

template <class T>
void pool(const Params& params) {
  const int64_t image_size = int64_t{params.rows.size} * params.columns.size * params.depth;
  const int64_t row_size = int64_t{params.columns.windows} * params.depth;
  const int64_t rows = params.rows.windows;
  const auto pool_row = params.depth == 1 ? pool_flat_row<T> : pool_deep_row<T>;
  cpu::parallel_for(params.images * rows, ceil_div(image_size, rows), [&](auto begin, auto end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* image = static_cast<const T*>(params.from) + row / rows * image_size;
      pool_row(params, image, static_cast<int>(row % rows), row * row_size);
    }
  });
}

// Adds the gradients of `count` channels of one image to `sums`, whose depth is `pitch`.
template <class T, bool kIsFlat>
void scatter(const Params params, int64_t offset, int count, Compute<T>* sums, int64_t pitch) {
  if constexpr (kIsFlat) pitch = count = 1;
  const Axis rows = params.rows;
  const Axis columns = params.columns;
  const Divisor width = columns.size;
  for (int row = 0; row < rows.windows; ++row) {
    const int top = rows.begin(row) * columns.size;
    const int bottom = rows.end(row) * columns.size;
    for (int column = 0; column < columns.windows; ++column, offset += params.depth) {
      const int left = columns.origin(column);
      for (int lane = 0; lane < count; ++lane) {
        const int index = params.indices[offset + lane];
        if (index < top || index >= bottom) continue;
        if (static_cast<unsigned>(index % width - left) >= unsigned(columns.kernel)) continue;
        sums[index * pitch + lane] += static_cast<const T*>(params.from)[offset + lane];
      }
    }
  }
}

template <class T>
void differentiate(const Params& params) {
  const int64_t depth = params.depth;
  const int64_t area = int64_t{params.rows.size} * params.columns.size;
  const int64_t windows = int64_t{params.rows.windows} * params.columns.windows;
  // A task is some channels of an image. 32 of them are at least a cache line.
  const int64_t wanted_tiles = ceil_div<int64_t>(cpu::thread_count(), params.images);
  const int64_t tile = min(depth, round_up<int64_t>(ceil_div(depth, wanted_tiles), 32));
  const auto add = depth == 1 ? scatter<T, true> : scatter<T, false>;
  const int64_t tiles = ceil_div(depth, tile);
  cpu::parallel_for(params.images * tiles, area * tile, [&](int64_t begin, int64_t end) {
    std::vector<Compute<T>> sums(sizeof(T) == 2 ? area * tile : 0);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t front = task % tiles * tile;
      const int count = static_cast<int>(min(tile, depth - front));
      const int64_t offset = task / tiles * windows * depth + front;
      T* out = static_cast<T*>(params.to) + task / tiles * area * depth + front;
      const auto each_run = [&](const auto& body) {
        if (tiles == 1) return body(0, area * depth);
        for (int64_t place = 0; place < area; ++place) body(place, count);
      };
      if constexpr (sizeof(T) == 2) {
        if (task > begin) std::ranges::fill(sums, 0.0f);
        add(params, offset, count, sums.data(), tile);
        each_run(
            [&](int64_t at, int64_t size) { narrow(out + at * depth, &sums[at * tile], size); });
      } else {
        each_run([&](int64_t at, int64_t size) { std::fill_n(out + at * depth, size, T{0}); });
        add(params, offset, count, out, depth);
      }
    }
  });
}

}  // namespace

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const Params& params) {
  cpu::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    if (params.is_backward) return differentiate<T>(params);
    pool<T>(params);
  });
}

}  // namespace opkiln::kernels::pooling
