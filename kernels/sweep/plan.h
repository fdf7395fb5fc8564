// How a sweep is launched on a GPU.
//
// If one block or one cluster can take a whole line, there is one launch. Otherwise a line is cut
// into chunks: a first launch summarizes them, a second merges their summaries, and a last one
// maps.
#pragma once

#include <cstdint>

#include "kernels/core/gpu.h"
#include "kernels/sweep/sweep.h"

namespace opkiln::kernels::sweep {

enum class Phase : uint8_t { kWhole, kFirst, kLast };

inline constexpr int kMaxRunThreads = 1024;
// Room for a summary from each warp and one of the block.
inline constexpr int kRunSummaries = kMaxRunThreads / 32 + 1;

// A slot is an aligned 16-byte pack that a run touches. A line's slots are numbered run by run.
struct RunsPlan {
  Lines lines;  // as given, or with each run as a line of its own
  int64_t run_slots;
  int64_t chunks;   // blocks for each line
  int chunk_slots;  // which the chunk's threads keep in shared memory
  int width;        // threads for each chunk: a power of two up to 32, or the whole block
  int threads;
  int shared_bytes;
  int64_t blocks;
  bool is_whole;  // with several chunks, they are a cluster
};

RunsPlan plan_runs(const Lines& given, DType dtype, const Traits& rule, const Gpu& gpu);

inline constexpr int kColumnThreads = 256;
// Rows that a thread loads at once. More would cost registers, and so resident threads.
constexpr int rows_in_flight(int lanes) { return lanes == 1 ? 8 : 4; }

// A block is `down` rows of `across` threads, and a thread has `lanes` neighbouring lines.
struct ColumnsPlan {
  int lanes;  // a pack's size, or 1 if rows are not whole packs
  int across;
  int down;
  int64_t tiles;       // blocks side by side
  int64_t chunks;      // of the first launch, in which blocks take turns down the rows
  int64_t chunk_rows;  // of the last launch
  int shared_bytes;
  bool is_whole;
};

ColumnsPlan plan_columns(const Lines& lines, DType dtype, const Traits& rule, const Gpu& gpu);

// The summaries of all chunks, [chunks, lines], and then those of whole lines.
int64_t workspace_bytes(const Operands& operands, const Traits& rule, const Gpu& gpu);

}  // namespace opkiln::kernels::sweep
