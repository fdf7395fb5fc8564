// Brings each step's gradient and packed rows to shared memory, and dequantizes the rows. A quad of
// the block's first threads has one row of the weight in each step.
#pragma once

#include "kernels/gguf/cuda/gemm/a_operand.cuh"
#include "kernels/gguf/cuda/row_copy.cuh"
#include "kernels/gguf/cuda/transposed/block.cuh"
#include "kernels/gguf/cuda/with_format.cuh"

namespace opkiln::kernels::gguf {

template <class T, class Mma>
class TransposedProducer {
 public:
  // It may come before pdl_wait().
  __device__ __forceinline__ static void prepare(int type, TransposedMemory<Mma> memory) {
    with_format(type, [&]<class Format>() {
      copy_codebook<Format>(memory.codebook(), kTransposedThreads);
    });
  }

  __device__ __forceinline__ TransposedProducer(const TransposedParams& p,
                                                const TransposedPlan& plan,
                                                const TransposedJob& job,
                                                TransposedMemory<Mma> memory)
      : p_(p), plan_(plan), job_(job), memory_(memory) {
    const int k_tile_at = job.k_tile * plan.k_tile_bytes;
    corner_ = p.weight.data + job.group.expert * p.expert_stride +
              job.first_row * p.weight.row_stride + k_tile_at;
    bytes_ = min(plan.k_tile_bytes, plan.row_bytes - k_tile_at);
    whole_rows_ = bytes_ == plan.k_tile_bytes && p.weight.row_stride >= 16 ? job.rows - 1 : 0;
    const uint8_t* first = corner_ + row_in(0) * p.weight.row_stride;
    shift_ = shift_of<1>(first);
    next_packed_ = first - shift_ + own_piece();
#pragma unroll
    for (int i = 0; i < kOwnXRows; ++i) {
      const int64_t x_row = job.x_row_of(p, threadIdx.x / 8 + kXRowsAtOnce * i);
      next_gradient_[i] = static_cast<const T*>(p.grad) + x_row * p.weight.rows + job.first_row +
                          threadIdx.x % 8 * 8;
    }
  }

  // The steps come in order. Each commits one group of copies, even past the last.
  __device__ __forceinline__ void load(int step) {
    if (step < job_.steps()) copy_packed(step), copy_gradient(step);
    ptx::cp_async_commit_group();
  }

  // Waits for the step's copies, after which kLater more steps have been asked for.
  template <class Format, int kLater>
  __device__ __forceinline__ void dequantize(int step) const {
    static_assert(!kIsQuantized<Format> ||
                  pitch_for(kKTileBytes<Format>, kAlignment<Format>) <= kMaxPitch);
    ptx::cp_async_wait_group<kLater>();
    __syncwarp();
    constexpr int kColumns = kIsQuantized<Format> ? kTileK : cuda::kSmemTileColumns;
    const uint8_t* packed =
        kIsQuantized<Format> ? memory_.packed(step, row_in(0)) + shift_ : source_in(step);
#pragma unroll 1
    for (int first = 0; first < kTileK; first += kColumns) {
      AOperand<Format, T, kColumns> share(packed + first * Format::kBytes, memory_.codebook());
      uint8_t* tiles = memory_.weight(step) + first / cuda::kSmemTileColumns * kWeightTileBytes;
#pragma unroll
      for (int k16 = 0; k16 < kColumns / kK16; k16 += 2) {
        const uint2 left = share.pairs(k16);
        const uint2 right = share.pairs(k16 + 1);
        store_pieces(tiles + k16 / 4 * kWeightTileBytes, k16 % 4 * 2,
                     {left.x, left.y, right.x, right.y});
      }
    }
  }

  __device__ __forceinline__ float scale_in(int step) const {
    if (p_.scale == nullptr) return 1;
    return p_.scale[job_.group.expert * p_.weight.rows + job_.first_row +
                    min(row_in(step), job_.rows - 1)];
  }

  // Follows dequantize().
  __device__ __forceinline__ void apply_scale(int step, float scale) const {
    if (p_.scale == nullptr) return;
    __syncwarp();
#pragma unroll 2
    for (int piece = 0; piece < kTileK / 8; ++piece) {
      auto& pair = *reinterpret_cast<cuda::Half2<T>*>(
          memory_.weight(step) + piece / 8 * kWeightTileBytes + cuda::swizzled(row_in(0), piece) +
          threadIdx.x % 4 * 4);
      pair = {T(float(pair.x) * scale), T(float(pair.y) * scale)};
    }
  }

 private:
  static constexpr int kXRowsAtOnce = kTransposedThreads / 8;
  static constexpr int kOwnXRows = Mma::kXRows / kXRowsAtOnce;  // of which a thread copies a piece
  static constexpr int kQuadBytes = 4 * 16;
  static constexpr int kMaxPitch = pitch_for(kKTileBytes<Q8_0>, kAlignment<Q8_0>);

  __device__ static int row_in(int step) { return step * kStepRows + int(threadIdx.x / 4); }
  __device__ static int own_piece() { return threadIdx.x % 4 * 16; }

  __device__ const uint8_t* source_in(int step) const {
    return corner_ + min(row_in(step), job_.rows - 1) * p_.weight.row_stride;
  }

  // This lane's pairs of four neighbouring pieces of the quad's row.
  __device__ __forceinline__ static void store_pieces(uint8_t* tile, int first_piece,
                                                      const uint32_t (&pairs)[4]) {
    if constexpr (Mma::kStoresMatrices) {
      const int lane = threadIdx.x % cuda::kWarpSize;
      const int row = threadIdx.x / cuda::kWarpSize * 8 + lane % 8;
      ptx::stmatrix_x4(ptx::shared_address(tile) + cuda::swizzled(row, first_piece + lane / 8),
                       pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<uint32_t*>(tile + cuda::swizzled(row_in(0), first_piece + i) +
                                     threadIdx.x % 4 * 4) = pairs[i];
      }
    }
  }

  // Rows past the job's last become zeros.
  __device__ __forceinline__ void copy_packed(int step) {
    uint8_t* const into = memory_.packed(step, row_in(0));
    const int reach = min(plan_.pitch, shift_ + plan_.k_tile_bytes);
    if (row_in(step) < whole_rows_) {
      uint8_t* const own = into + own_piece();
#pragma unroll
      for (int at = 0; at < kMaxPitch; at += kQuadBytes)
        if (at < reach - own_piece()) ptx::cp_async(own + at, next_packed_ + at, 16);
    } else {
      const uint8_t* const end = p_.weight.data + (p_.experts - 1) * p_.expert_stride +
                                 (p_.weight.rows - 1) * p_.weight.row_stride + plan_.row_bytes;
      const uint8_t* first = source_in(step);
      const int wanted = row_in(step) < job_.rows ? bytes_ : -shift_of<1>(first);
#pragma unroll 1
      for (int at = own_piece(); at < reach; at += kQuadBytes)
        copy_piece<1>(into, at, first, wanted, end);
    }
    next_packed_ += kStepRows * p_.weight.row_stride;
  }

  __device__ __forceinline__ void copy_gradient(int step) {
    const bool is_inside = step * kStepRows + int(threadIdx.x % 8 * 8) < job_.rows;
    const int x_rows = is_inside ? job_.group.rows - int(threadIdx.x / 8) : 0;
    uint8_t* const into = memory_.gradient(step) + cuda::swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < kOwnXRows; ++i) {
      ptx::cp_async_zfill(into + kXRowsAtOnce * i * cuda::kSmemTileRowBytes, next_gradient_[i],
                          kXRowsAtOnce * i >= x_rows);
      next_gradient_[i] += kStepRows;
    }
  }

  const TransposedParams& p_;
  const TransposedPlan& plan_;
  const TransposedJob& job_;
  TransposedMemory<Mma> memory_;
  const uint8_t* corner_;
  int shift_;       // of this quad's rows, which lie a multiple of 16 bytes apart
  int bytes_;       // of the K tile
  int whole_rows_;  // They go in whole pieces, since another row lies behind a full K tile.
  const uint8_t* next_packed_;
  const T* next_gradient_[kOwnXRows];
};

}  // namespace opkiln::kernels::gguf
