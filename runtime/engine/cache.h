// The keys and values of every layer. It starts empty, and grows within a budget.
#pragma once

#include "runtime/models/network.h"

namespace opkiln::runtime {

class Cache {
 public:
  Cache(llm::Model model, std::optional<int64_t> budget);

  int64_t pages() const { return pages_; }
  int64_t page_bytes() const { return page_bytes_; }
  at::TensorList tensors() const { return tensors_; }

  // The size to grow to. It is the present one if the budget allows no gain that is worth a copy.
  int64_t next_size(int64_t needed, int64_t wanted) const;
  // Grows to `pages`, or to fewer if the memory is not there after all. Addresses change.
  void grow(int64_t pages);
  void release();
  // Memory that the allocator refused may be free by now.
  void forget_refusal() { refused_pages_ = INT32_MAX; }

 private:
  void resize(int64_t pages);

  llm::Model model_;
  std::optional<int64_t> budget_;
  int64_t page_bytes_ = 0;
  int64_t pages_ = 0;
  int64_t refused_pages_ = INT32_MAX;  // the allocator has refused this many
  std::vector<at::Tensor> tensors_;
};

}  // namespace opkiln::runtime
