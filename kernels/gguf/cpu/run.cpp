#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <vector>

#include "kernels/gguf/cpu/cpu_tier.h"
#include "kernels/gguf/cpu/grouped.h"
#include "kernels/gguf/formats/split_q4_k.h"

namespace opkiln::kernels::gguf {
namespace {

// Fewer values than this do not repay waking another thread.
constexpr int64_t kGrain = 32768;

template <class Params>
void run_here(const Params& params, int64_t begin, int64_t end) {
  cpu::dispatch_tier(cpu::best_tier(),
                     [&]<cpu::Tier kTier>() { run_range<kTier>(params, begin, end); });
}

template <class Params>
void run_in_parallel(const Params& params, int64_t items, int64_t values_per_item) {
  at::parallel_for(0, items, ceil_div(kGrain, values_per_item),
                   [&](int64_t begin, int64_t end) { run_here(params, begin, end); });
}

// Faulting in a new result 4 KB at a time takes several times as long as computing it.
void ask_for_huge_pages(void* memory, int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const int64_t head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePage);
  if (bytes - head < kHugePage) return;
  madvise(static_cast<char*>(memory) + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// Into products of at most kCpuXRows rows.
std::vector<GemmParams> cut_to_size(std::span<const GemmParams> products) {
  std::vector<GemmParams> parts;
  for (const GemmParams& p : products) {
    for (int64_t first = 0; first < p.rows; first += kCpuXRows) {
      GemmParams& part = parts.emplace_back(p);
      part.rows = min(kCpuXRows, p.rows - first);
      part.x = static_cast<const float*>(p.x) + first * p.x_stride;
      part.out = static_cast<float*>(p.out) + first * p.out_stride;
      if (p.bias != nullptr) part.bias = static_cast<const float*>(p.bias) + first * p.bias_stride;
    }
  }
  return parts;
}

}  // namespace

void run_cpu(const DequantizeParams& params) {
  const int64_t columns = params.weight.columns;
  ask_for_huge_pages(params.out, params.rows * columns * size_of(params.dtype));
  run_in_parallel(params, params.rows * ceil_div(columns, kCpuStretch), min(columns, kCpuStretch));
}

void run_cpu(const SplitDequantizeParams& params) {
  constexpr int64_t kValues = SplitQ4_K::kValues;
  run_in_parallel(params, params.rows * ceil_div(params.columns, kValues), kValues);
}

void run_cpu(const GemmParams& params) {
  if (params.rows > kCpuXRows) return run_cpu({&params, 1});
  run_in_parallel(params, params.weight.rows, params.rows * params.weight.columns);
}

// The weights' rows are laid end to end, each as long as its work, and threads take equal lengths.
void run_cpu(std::span<const GemmParams> whole_products) {
  const std::vector<GemmParams> products = cut_to_size(whole_products);
  const auto work_of_row = [](const GemmParams& p) { return (p.rows + 1) * p.weight.columns; };
  int64_t total = 0;
  for (const GemmParams& p : products) total += p.weight.rows * work_of_row(p);
  at::parallel_for(0, total, 2 * kGrain, [&](int64_t begin, int64_t end) {
    for (const GemmParams& p : products) {
      const auto row_at = [&](int64_t work) {
        return min(ceil_div(max<int64_t>(work, 0), work_of_row(p)), p.weight.rows);
      };
      if (row_at(begin) < row_at(end)) run_here(p, row_at(begin), row_at(end));
      begin -= p.weight.rows * work_of_row(p);
      end -= p.weight.rows * work_of_row(p);
    }
  });
}

}  // namespace opkiln::kernels::gguf
