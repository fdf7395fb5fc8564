// Rewrites both operands as panels (panels.h), whatever their strides and alignment.
//
// A block makes one step of one panel. A thread reads eight values along K of a row and writes them
// as one 16-byte piece in each plane. The lanes of a warp lie so that both reads and writes fill
// sectors.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/types.cuh"
#include "kernels/math/bits.h"
#include "kernels/matmul/launchers.h"

namespace opkiln::kernels::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kPiece = 8;

struct Source {
  Operand operand;  // from the part's corner on
  int64_t rows;
  unsigned panels;  // in each matrix
  bool along_k;
  uint4* out;
};

struct Packing {
  Source sources[2];
  unsigned first_blocks;  // that work on the first source
  unsigned steps;
  int64_t k;
};

// Three bfloat16 hold all 24 bits of a float32, unless it is not finite, rounds up to infinity or
// has bits below 2^-133. Then the first gets a NaN, which marks the results that need repair.
__device__ void write_piece(const float (&values)[kPiece], uint4* out, int plane_stride) {
  float rest[kPiece];
  cuda::Pack<__nv_bfloat16> planes[3];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) rest[i] = values[i];
#pragma unroll
  for (auto& plane : planes) {
    plane = cuda::narrow<__nv_bfloat16>(rest);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) rest[i] -= static_cast<float>(plane.values[i]);
  }
  bool is_exact = true;
#pragma unroll
  for (const float remainder : rest) is_exact &= remainder == 0.0f;
  if (!is_exact) planes[0].values[0] = __nv_bfloat16(math::kNan);
#pragma unroll
  for (int i = 0; i < 3; ++i)
    cuda::store_pack(reinterpret_cast<__nv_bfloat16*>(out + i * plane_stride), planes[i]);
}

__device__ void write_piece(const uint16_t (&values)[kPiece], uint4* out, int /*plane_stride*/) {
  const auto pair = [&](int i) { return values[i] | uint32_t{values[i + 1]} << 16; };
  *out = {pair(0), pair(2), pair(4), pair(6)};
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_panels(const __grid_constant__ Packing packing) {
  constexpr Format kFormat = format_for(sizeof(T));
  constexpr int kPiecesInRow = kFormat.tile_k / kPiece;
  constexpr int kPiecesInPlane = kPiecesInRow * kPanelRows;
  constexpr int kPiecesPerThread = kPiecesInPlane / kThreads;
  cuda::pdl_trigger();

  const bool is_second = blockIdx.x >= packing.first_blocks;
  const Source& source = packing.sources[is_second ? 1 : 0];
  const Operand& operand = source.operand;
  const unsigned block = blockIdx.x - (is_second ? packing.first_blocks : 0);
  // Neighbouring blocks read neighbouring memory.
  const unsigned matrix = block / (packing.steps * source.panels);
  const unsigned within = block % (packing.steps * source.panels);
  const unsigned step = source.along_k ? within % packing.steps : within / source.panels;
  const unsigned panel = source.along_k ? within / packing.steps : within % source.panels;
  uint4* out = source.out + ((int64_t{matrix} * source.panels + panel) * packing.steps + step) *
                                kFormat.planes * kPiecesInPlane;

  alignas(16) T values[kPiecesPerThread][kPiece];
  int places[kPiecesPerThread];
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const int index = i * kThreads + threadIdx.x;
    const int row = source.along_k ? index / kPiecesInRow : index % kPanelRows;
    const int piece = source.along_k ? index % kPiecesInRow : index / kPanelRows;
    places[i] = piece * kPanelRows + row;

    const int64_t own_row = int64_t{panel} * kPanelRows + row;
    const int64_t kk = int64_t{step} * kFormat.tile_k + piece * kPiece;
    const auto count =
        static_cast<int>(own_row < source.rows ? min<int64_t>(packing.k - kk, kPiece) : 0);
    const T* from = static_cast<const T*>(operand.data) + matrix * operand.batch_stride +
                    own_row * operand.row_stride + kk * operand.k_stride;
    if (count == kPiece && operand.k_stride == 1 && cuda::is_pack_aligned(from)) {
#pragma unroll
      for (int j = 0; j < kPiece; j += cuda::Pack<T>::kSize)
        cuda::store_pack(&values[i][j], cuda::load_pack(from + j));
    } else {
#pragma unroll
      for (int j = 0; j < kPiece; ++j) values[i][j] = j < count ? from[j * operand.k_stride] : T{0};
    }
  }
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i)
    write_piece(values[i], out + places[i], kPiecesInPlane);
}

}  // namespace

void launch_packing(const Params& params, const Part& part, void* a_panels, void* b_panels,
                    Stream stream) {
  const int element_bytes = size_of(params.dtype);
  const Format format = format_for(element_bytes);
  const auto source_of = [&](Operand operand, int64_t first_row, int64_t rows, int64_t tile,
                             void* out) {
    const int64_t offset = part.start.batch * operand.batch_stride +
                           first_row * operand.row_stride + part.start.k * operand.k_stride;
    operand.data = static_cast<const std::byte*>(operand.data) + offset * element_bytes;
    return Source{operand, rows, static_cast<unsigned>(round_up(rows, tile) / kPanelRows),
                  runs_along_k(operand, rows), static_cast<uint4*>(out)};
  };
  const Source a = source_of(params.a, part.start.m, part.size.m, kPanelRows, a_panels);
  const Source b = source_of(params.b, part.start.n, part.size.n, format.columns, b_panels);
  const auto steps = static_cast<unsigned>(ceil_div<int64_t>(part.size.k, format.tile_k));
  const auto blocks_per_panel = static_cast<unsigned>(part.size.batch * steps);
  cuda::launch(element_bytes == 4 ? pack_panels<float> : pack_panels<uint16_t>,
               {.action = "matmul",
                .stream = stream,
                .blocks = blocks_per_panel * (a.panels + b.panels),
                .threads = kThreads},
               Packing{{a, b}, blocks_per_panel * a.panels, steps, part.size.k});
}

}  // namespace opkiln::kernels::matmul
