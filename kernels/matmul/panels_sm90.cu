// A persistent, warp-specialized GEMM on wgmma, of two operands that have been packed into panels.
//
// One block stays on each SM and takes tile after tile. A producer thread keeps a pipeline
// of stages filled by TMA copies, running on into the next tile while the last is stored. Two
// warpgroups each multiply 64 of the tile's rows (wgmma_tile.cuh) and store them (epilogue.cuh).

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pipeline.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/types.cuh"

#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/launchers.h"
#include "kernels/matmul/wgmma_tile.cuh"

namespace opkiln::kernels::matmul {
namespace {

constexpr int kConsumers = kPanelRows / ptx::Accumulators::kRows;
constexpr int kConsumerWarps = kConsumers * ptx::kWarpgroupSize / cuda::kWarpSize;
constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupSize;
constexpr int kStages = 4;
constexpr int kStageBytes = 48 * 1024;
// Tiles are taken in bands of so many rows of tiles, so that a wave shares its panels in L2.
constexpr unsigned kBand = 12;

using Pipeline = cuda::Pipeline<kStages>;

struct Storage {
  alignas(128) std::byte stages[kStages][kStageBytes];
  Staging staging[kConsumerWarps];
  Pipeline pipeline;
};

struct Work {
  Shape whole;
  Part part;
  const std::byte* a_panels;
  const std::byte* b_panels;
  void* out;
  uint8_t* suspects;
  unsigned tiles_m;
  unsigned tiles_n;
  unsigned tiles;
  unsigned steps;
  unsigned splits;
};

// In tiles, within the part.
struct Place {
  unsigned split;
  unsigned matrix;
  unsigned row;
  unsigned column;
  unsigned first_step;
  unsigned steps;

  __device__ Place(const Work& work, unsigned tile) {
    const unsigned outer = tile / (work.tiles_m * work.tiles_n);
    split = outer % work.splits;
    matrix = outer / work.splits;
    first_step = split * work.steps / work.splits;
    steps = (split + 1) * work.steps / work.splits - first_step;

    const unsigned within = tile % (work.tiles_m * work.tiles_n);
    const unsigned band_start = within / (kBand * work.tiles_n) * kBand;
    const unsigned height = min(kBand, work.tiles_m - band_start);
    const unsigned in_band = within - band_start * work.tiles_n;
    row = band_start + in_band % height;
    column = in_band / height;
  }
};

template <class T>
__device__ void produce(const Work& work, Storage& storage) {
  constexpr Format kFormat = format_for(sizeof(T));
  constexpr int kBytes = kFormat.step_bytes();
  constexpr int kPanelsOfB = kFormat.columns / kPanelRows;
  static_assert((1 + kPanelsOfB) * kBytes == kStageBytes);
  const int64_t panel_bytes = int64_t{work.steps} * kBytes;

  Pipeline::State state;
  for (unsigned tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    const Place place(work, tile);
    const std::byte* a = work.a_panels + (place.matrix * work.tiles_m + place.row) * panel_bytes +
                         int64_t{place.first_step} * kBytes;
    const std::byte* b = work.b_panels +
                         (place.matrix * work.tiles_n + place.column) * kPanelsOfB * panel_bytes +
                         int64_t{place.first_step} * kBytes;
    for (unsigned step = 0; step < place.steps; ++step, state.advance(), a += kBytes, b += kBytes) {
      std::byte* stage = storage.stages[state.stage];
      ptx::Mbarrier& full = storage.pipeline.full[state.stage];
      storage.pipeline.producer_acquire(state);
      full.arrive_expect_tx(kStageBytes);
      ptx::cp_async_bulk(stage, a, kBytes, full);
      for (int i = 0; i < kPanelsOfB; ++i)
        ptx::cp_async_bulk(stage + (1 + i) * kBytes, b + i * panel_bytes, kBytes, full);
    }
  }
}

template <class T>
__device__ __forceinline__ void store(const Work& work, const Place& place,
                                      const TileAccumulators<T>& acc, Storage& storage) {
  const Shape& whole = work.whole;
  const int warp = threadIdx.x / cuda::kWarpSize;
  const int64_t matrix = place.split * whole.batch + work.part.start.batch + place.matrix;
  const int64_t tile_row = work.part.start.m + int64_t{place.row} * kPanelRows;
  const int64_t row = tile_row + warp * kWarpRows;
  const int64_t column = work.part.start.n + int64_t{place.column} * format_for(sizeof(T)).columns;

  const Destination<T> to{static_cast<T*>(work.out) + (matrix * whole.m + row) * whole.n + column,
                          whole.n, whole.m - row, whole.n - column,
                          std::is_same_v<T, float> && work.part.start.k > 0};
  const bool has_suspect = store_rows(acc, to, storage.staging[warp]);
  if constexpr (std::is_same_v<T, float>) {
    static_assert(kConsumerWarps == sizeof(Suspects));
    const bool any = __any_sync(cuda::kAllLanes, has_suspect);
    if (threadIdx.x % cuda::kWarpSize == 0) {
      work.suspects[suspects_index(whole, matrix, tile_row, column) * sizeof(Suspects) + warp] =
          any;
    }
  }
}

template <class T>
__device__ __forceinline__ void consume(const Work& work, Storage& storage, int consumer) {
  // Only wgmma reads a stage, so one lane speaks for its warp.
  Pipeline::State previous;
  const auto release_previous = [&] {
    if (threadIdx.x % cuda::kWarpSize == 0) storage.pipeline.consumer_release(previous);
  };
  Pipeline::State state;
  for (unsigned tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    const Place place(work, tile);
    if (place.steps == 0) continue;  // a short last part leaves this split's sum as it is
    TileAccumulators<T> acc;
    for (unsigned step = 0; step < place.steps; ++step, previous = state, state.advance()) {
      const std::byte* stage = storage.stages[state.stage];
      storage.pipeline.consumer_wait(state);
      __syncwarp();
      acc.add({stage + consumer * ptx::Accumulators::kRows * 16, kPieceStride},
              {stage + format_for(sizeof(T)).step_bytes(), kPieceStride}, step == 0);
      if (step > 0) release_previous();
    }
    acc.finish();
    release_previous();
    store(work, place, acc, storage);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) gemm_wgmma(const __grid_constant__ Work work) {
  extern __shared__ __align__(128) std::byte shared[];
  Storage& storage = *reinterpret_cast<Storage*>(shared);
  storage.pipeline.init_by_block(1, kConsumerWarps);
  __syncthreads();
  cuda::pdl_wait();
  cuda::pdl_trigger();

  // The shuffle tells the compiler that a warp agrees, which keeps descriptors in uniform
  // registers.
  const int warpgroup = __shfl_sync(cuda::kAllLanes, threadIdx.x / ptx::kWarpgroupSize, 0);
  if (warpgroup == kConsumers) {
    ptx::setmaxnreg_dec<40>();
    if (threadIdx.x % ptx::kWarpgroupSize == 0) produce<T>(work, storage);
  } else {
    ptx::setmaxnreg_inc<232>();
    consume<T>(work, storage, warpgroup);
  }
}

}  // namespace

void launch_panels(const Params& params, const Part& part, int64_t splits, const void* a_panels,
                   const void* b_panels, Suspects* suspects, const Gpu& gpu, Stream stream) {
  const Format format = format_for(size_of(params.dtype));
  const auto count = [](int64_t size, int64_t unit) {
    return static_cast<unsigned>(ceil_div(size, unit));
  };
  const unsigned tiles_m = count(part.size.m, kPanelRows);
  const unsigned tiles_n = count(part.size.n, format.columns);
  const Work work{params.shape,
                  part,
                  static_cast<const std::byte*>(a_panels),
                  static_cast<const std::byte*>(b_panels),
                  params.out,
                  reinterpret_cast<uint8_t*>(suspects),
                  tiles_m,
                  tiles_n,
                  static_cast<unsigned>(part.size.batch * splits) * tiles_m * tiles_n,
                  count(part.size.k, format.tile_k),
                  static_cast<unsigned>(splits)};
  cuda::Floats::dispatch(params.dtype, [&]<class T>() {
    cuda::launch(gemm_wgmma<T>,
                 {.action = "matmul",
                  .stream = stream,
                  .blocks = min<int64_t>(work.tiles, gpu.sms),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Storage),
                  .pdl = true},
                 work);
  });
}

}  // namespace opkiln::kernels::matmul
