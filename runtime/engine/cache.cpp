#include "runtime/engine/cache.h"

#include <ATen/ops/empty.h>

#include "runtime/engine/device.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kLeastPages = 64;
// The default budget leaves this for a step's activations, its logits and the graphs.
constexpr int64_t kSpareBytes = int64_t{1} << 30;

}  // namespace

Cache::Cache(llm::Model model, std::optional<int64_t> budget)
    : model_(std::move(model)), budget_(budget) {
  for (const auto [kv_heads, head_dim] : model_.parts().network->caches)
    page_bytes_ += 2 * llm::kPageSize * kv_heads * head_dim * c10::elementSize(model_.dtype());
  tensors_.resize(2 * model_.parts().network->caches.size());
}

int64_t Cache::next_size(int64_t needed, int64_t wanted) const {
  int64_t most = budget_.value_or(0) / page_bytes_;
  if (!budget_) {
    const int64_t bytes = free_memory(model_.device());
    const int64_t more = (bytes - std::min(bytes / 2, kSpareBytes + bytes / 16)) / page_bytes_;
    most = model_.device().is_cpu() ? more : pages_ + more;
  }
  most = std::min(most, refused_pages_ - 1);
  // torch keeps the memory of each smaller size, so the steps are few and large.
  const int64_t size = std::min(std::max({wanted + wanted / 8, 2 * pages_, kLeastPages}), most);
  const bool is_worthwhile =
      budget_ || size >= pages_ + pages_ / 8 || (size >= needed && needed > pages_);
  return size > pages_ && is_worthwhile ? size : pages_;
}

void Cache::grow(int64_t pages) {
  for (; pages > pages_; pages = (pages + pages_) / 2) {
    try {
      resize(pages);
      pages_ = pages;
    } catch (const c10::OutOfMemoryError&) {
      if (pages == 1) throw;
      if (pages_ > 0) refused_pages_ = pages;
    }
  }
}

// A layer at a time, so that the old and the new cache never both exist whole.
void Cache::resize(int64_t pages) {
  const std::vector<CacheShape>& shapes = model_.parts().network->caches;
  for (size_t layer = 0; layer < shapes.size(); ++layer) {
    const at::Tensor both =
        at::empty({2, pages, llm::kPageSize, shapes[layer].kv_heads, shapes[layer].head_dim},
                  at::dtype(model_.dtype()).device(model_.device()));
    for (int half = 0; half < 2; ++half) {
      at::Tensor& tensor = tensors_[2 * layer + half];
      if (pages_ > 0) {
        both[half].narrow(0, 0, pages_).copy_(tensor.narrow(0, 0, pages_));
        // It may have been allocated for another stream, whose next allocation could get it.
        if (!tensor.is_cpu()) tensor.record_stream(current_stream(tensor.device()));
      }
      tensor = both[half];
    }
  }
}

void Cache::release() {
  std::ranges::fill(tensors_, at::Tensor());
  pages_ = 0;
  forget_refusal();
}

}  // namespace opkiln::runtime
