// Max pooling reads each window straight from global memory: L1 serves what windows share.
//
// The derivative is a gather. A thread owns some inputs and visits the windows that hold them in a
// fixed order, so it needs no atomics and writes each element once.

#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/pooling/pooling.h"

namespace opkiln::kernels::pooling {
namespace {

constexpr int kThreads = 256;

// One launch's share of a grid of [images, rows, columns, packs] threads. It is whole rows, and
// few enough that 32-bit division finds a thread's place.
struct Slice {
  int64_t first_image;
  int first_row;
  int threads;
  Divisor rows;
  Divisor columns;
  Divisor packs;
};

struct Place {
  int64_t image;
  int row;
  int column;
  int pack;
};

__device__ __forceinline__ Place place_of(int thread, const Slice& slice) {
  const int cell = thread / slice.packs;
  const int line = cell / slice.columns;
  const int images = (slice.first_row + line) / slice.rows;
  return {slice.first_image + images, slice.first_row + line - images * slice.rows,
          cell - line * slice.columns, thread - cell * slice.packs};
}

// Outputs, one below the other, for each thread. One of a single channel is too few bytes in
// flight.
__host__ __device__ constexpr int stack_of(int lanes) { return lanes == 1 ? 4 : 1; }

template <class T, int kLanes>
struct Maxima {
  __device__ __forceinline__ void take(const cuda::Lanes<T, kLanes>& values, int index,
                                       bool is_first) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (is_first || replaces(values[lane], best[lane])) {
        best[lane] = values[lane];
        where[lane] = index;
      }
    }
  }

  Compute<T> best[kLanes];
  int where[kLanes];
};

template <int kLanes>
__device__ __forceinline__ void store_indices(int32_t* to, const int (&indices)[kLanes]) {
  if constexpr (kLanes == 2) {
    *reinterpret_cast<int2*>(to) = {indices[0], indices[1]};
  } else {
    cuda::Lanes<int, kLanes>::store(to, indices);
  }
}

// A kWindow other than 0 is the size of a square window. Its loads are then all in flight together:
// one that would fall in the padding repeats the nearest element, which changes nothing.
template <class T, int kLanes, int kWindow>
__global__ void __launch_bounds__(kThreads)
    max_pool(const __grid_constant__ Params params, const __grid_constant__ Slice slice) {
  using Values = cuda::Lanes<T, kLanes>;
  constexpr int kStack = stack_of(kLanes);
  const Axis& rows = params.rows;
  const Axis& columns = params.columns;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (thread >= slice.threads) return;

  const Place place = place_of(thread, slice);
  const int64_t area = rows.size * columns.size;
  const char* image = reinterpret_cast<const char*>(
      static_cast<const T*>(params.from) + place.image * area * params.depth + place.pack * kLanes);
  const uint32_t pitch = params.depth * sizeof(T);
  const auto load = [&](uint32_t index) {
    return Values::load(reinterpret_cast<const T*>(image + uint64_t{index} * pitch));
  };

  Maxima<T, kLanes> maxima[kStack];
#pragma unroll
  for (int i = 0; i < kStack; ++i) {
    const int row = min(place.row * kStack + i, rows.windows - 1);
    if constexpr (kWindow > 0) {
#pragma unroll
      for (int tap = 0; tap < kWindow * kWindow; ++tap) {
        const int h = min(max(rows.origin(row) + tap / kWindow, 0), rows.size - 1);
        const int w = min(max(columns.origin(place.column) + tap % kWindow, 0), columns.size - 1);
        maxima[i].take(load(h * columns.size + w), h * columns.size + w, tap == 0);
      }
    } else {
      const int left = columns.begin(place.column);
      const int right = columns.end(place.column);
      const int corner = rows.begin(row) * columns.size + left;
      maxima[i].take(load(corner), corner, true);
      for (int h = rows.begin(row); h < rows.end(row); ++h) {
#pragma unroll 4
        for (int index = h * columns.size + left; index < h * columns.size + right; ++index) {
          maxima[i].take(load(index), index, false);
        }
      }
    }
  }

  const int row_size = columns.windows * params.depth;
  int64_t offset = (place.image * rows.windows + place.row * kStack) * row_size +
                   (place.column * params.depth + place.pack * kLanes);
#pragma unroll
  for (int i = 0; i < kStack; ++i, offset += row_size) {
    if (i > 0 && place.row * kStack + i >= rows.windows) break;
    Values::store(static_cast<T*>(params.to) + offset, maxima[i].best);
    store_indices(params.indices + offset, maxima[i].where);
  }
}

// A thread has kDeep neighbouring channels, or kWide neighbouring places of a row.
template <class T, int kDeep, int kWide>
__global__ void __launch_bounds__(kThreads)
    max_pool_backward(const __grid_constant__ Params params, const __grid_constant__ Slice slice) {
  constexpr int kLanes = kDeep * kWide;
  const Axis& rows = params.rows;
  const Axis& columns = params.columns;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  cuda::pdl_wait();
  cuda::pdl_trigger();
  if (thread >= slice.threads) return;

  const Place place = place_of(thread, slice);
  const int w = place.column * kWide;
  const int own = place.row * columns.size + w;
  const int first_column = columns.first_window(w);
  const int end_column = columns.end_window(w + kWide - 1);
  Compute<T> sums[kLanes] = {};
  for (int row = rows.first_window(place.row); row < rows.end_window(place.row); ++row) {
    const int64_t start =
        (place.image * rows.windows + row) * columns.windows * params.depth + place.pack * kDeep;
#pragma unroll(kWide > 1 ? 4 : 2)
    for (int column = first_column; column < end_column; ++column) {
      const int64_t offset = start + column * params.depth;
      const auto gradients =
          cuda::Lanes<T, kDeep>::load(static_cast<const T*>(params.from) + offset);
      if constexpr (kWide > 1) {
        const uint32_t lane = static_cast<uint32_t>(params.indices[offset]) - own;
        const bool is_inside = lane + w - columns.origin(column) < uint32_t(columns.kernel);
#pragma unroll
        for (int i = 0; i < kWide; ++i) {
          if (is_inside & (lane == i)) sums[i] += gradients[0];
        }
      } else {
        // Two indices are half a pack.
        constexpr int kTogether = kDeep == 2 ? 1 : kDeep;
#pragma unroll
        for (int first = 0; first < kDeep; first += kTogether) {
          const auto indices = cuda::Lanes<int, kTogether>::load(params.indices + offset + first);
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            if (indices[i] == own) sums[first + i] += gradients[first + i];
          }
        }
      }
    }
  }
  const int64_t offset = (place.image * rows.size * columns.size + own) * params.depth;
  cuda::Lanes<T, kLanes>::store(static_cast<T*>(params.to) + offset + place.pack * kDeep, sums);
}

using Kernel = void (*)(Params, Slice);

void launch_slices(Kernel kernel, const Params& params, int rows, int columns, int packs,
                   Stream stream) {
  const int64_t row_threads = int64_t{columns} * packs;
  const int64_t max_rows = 4 * kMaxExtent / row_threads;
  for (int64_t row = 0; row < params.images * rows; row += max_rows) {
    const int threads = min(max_rows, params.images * rows - row) * row_threads;
    const cuda::Launch shape{.action = "max pooling",
                             .stream = stream,
                             .blocks = ceil_div(threads, kThreads),
                             .threads = kThreads,
                             .pdl = current_gpu().pdl};
    cuda::launch(kernel, shape, params,
                 Slice{row / rows, static_cast<int>(row % rows), threads, rows, columns, packs});
  }
}

template <class T, int kLanes>
void launch_forward(const Params& params, Stream stream) {
  const int window = params.rows.kernel == params.columns.kernel ? params.rows.kernel : 0;
  const Kernel kernel = window == 2   ? max_pool<T, kLanes, 2>
                        : window == 3 ? max_pool<T, kLanes, 3>
                                      : max_pool<T, kLanes, 0>;
  launch_slices(kernel, params, ceil_div(params.rows.windows, stack_of(kLanes)),
                params.columns.windows, params.depth / kLanes, stream);
}

template <class T, int kDeep, int kWide>
void launch_backward(const Params& params, Stream stream) {
  launch_slices(max_pool_backward<T, kDeep, kWide>, params, params.rows.size,
                params.columns.size / kWide, params.depth / kDeep, stream);
}

}  // namespace

void run_cuda(const Params& params, Stream stream) {
  cuda::Floats::dispatch_with_float64(params.dtype, [&]<class T>() {
    constexpr int kPack = cuda::Pack<T>::kSize;
    const bool is_deep = params.depth % kPack == 0;
    if (!params.is_backward) {
      return is_deep ? launch_forward<T, kPack>(params, stream)
                     : launch_forward<T, 1>(params, stream);
    }
    if (is_deep) return launch_backward<T, kPack, 1>(params, stream);
    if (params.depth == 1 && params.columns.size % kPack == 0) {
      return launch_backward<T, 1, kPack>(params, stream);
    }
    launch_backward<T, 1, 1>(params, stream);
  });
}

}  // namespace opkiln::kernels::pooling
