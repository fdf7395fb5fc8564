#include "ops/mutation.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace opkiln::ops {
namespace {

// Asks whether multiples of some strides, each from 0 to a limit, can add up to a target. For the
// strides of real views the search hardly branches. If it goes on too long, the answer is yes.
class StrideSum {
 public:
  void add(int64_t stride, int64_t limit) {
    if (stride == 0 || limit == 0) return;
    const auto place = std::find_if(terms_.begin(), terms_.end(),
                                    [&](const Term& term) { return term.stride <= stride; });
    if (place != terms_.end() && place->stride == stride) {
      place->limit += limit;
    } else {
      terms_.insert(place, {stride, limit});
    }
    reach_ += stride * limit;
  }

  int64_t reach() const { return reach_; }
  bool can_equal(int64_t target) { return search(0, target, reach_); }

 private:
  struct Term {
    int64_t stride;
    int64_t limit;
  };

  bool search(size_t index, int64_t target, int64_t reach) {
    if (target < 0 || target > reach) return false;
    if (index == terms_.size()) return true;
    const auto [stride, limit] = terms_[index];
    const int64_t rest = reach - stride * limit;
    for (int64_t count = std::min(limit, target / stride);
         count >= 0 && target - count * stride <= rest; --count) {
      if (--steps_left_ < 0 || search(index + 1, target - count * stride, rest)) return true;
    }
    return false;
  }

  c10::SmallVector<Term, 12> terms_;  // by falling stride
  int64_t reach_ = 0;
  int steps_left_ = 1 << 22;
};

bool has_elements(const at::Tensor& tensor) {
  return !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.numel() > 0;
}

// Meta tensors, and the fake and functional ones of a tracer, have only an offset into a storage.
bool has_address(const at::Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

int64_t address_of(const at::Tensor& tensor) {
  return has_address(tensor) ? reinterpret_cast<intptr_t>(tensor.const_data_ptr())
                             : tensor.storage_offset() * tensor.element_size();
}

void add_bytes(StrideSum& sum, const at::Tensor& tensor) {
  sum.add(1, tensor.element_size() - 1);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    sum.add(tensor.stride(dim) * tensor.element_size(), tensor.size(dim) - 1);
  }
}

// Two indices first differ in some dimension. There one is ahead by at least 1, and in the later
// dimensions they may differ either way.
bool overlaps_itself(const at::Tensor& tensor) {
  if (!has_elements(tensor) || tensor.is_non_overlapping_and_dense()) return false;
  for (int64_t first = 0; first < tensor.dim(); ++first) {
    if (tensor.size(first) == 1) continue;
    StrideSum sum;
    for (int64_t dim = first + 1; dim < tensor.dim(); ++dim) {
      sum.add(tensor.stride(dim), 2 * (tensor.size(dim) - 1));
    }
    const int64_t target = sum.reach() / 2 - tensor.stride(first);
    sum.add(tensor.stride(first), tensor.size(first) - 2);
    if (sum.can_equal(target)) return true;
  }
  return false;
}

}  // namespace

bool share_memory(const at::Tensor& first, const at::Tensor& second) {
  if (!has_elements(first) || !has_elements(second)) return false;
  if (!has_address(first) && !first.is_alias_of(second)) return false;
  // Counting the second tensor's bytes back from its last makes every term positive.
  StrideSum sum;
  add_bytes(sum, second);
  const int64_t last_byte = address_of(second) + sum.reach();
  add_bytes(sum, first);
  return sum.can_equal(last_byte - address_of(first));
}

void check_elements_distinct(Operator op, Named argument) {
  TORCH_CHECK(!overlaps_itself(argument.tensor), op, argument.name,
              " is written, so its elements must not share memory, but it has shape ",
              argument.tensor.sym_sizes(), " and strides ", argument.tensor.sym_strides());
}

void check_disjoint(Operator op, Named argument, Named other) {
  TORCH_CHECK(!share_memory(argument.tensor, other.tensor), op, argument.name,
              " must not share elements with ", other.name);
}

void check_all_disjoint(Operator op, c10::ArrayRef<Named> written, c10::ArrayRef<Named> read) {
  using Address = std::pair<const void*, int64_t>;  // see has_address
  struct Extent {
    Address first;
    Address last;
    const Named* argument;
    bool is_written;
  };
  std::vector<Extent> extents;
  const auto add = [&](const Named& argument, bool is_written) {
    const at::Tensor& tensor = argument.tensor;
    if (!has_elements(tensor)) return;
    const void* base = has_address(tensor) ? nullptr : tensor.storage().unsafeGetStorageImpl();
    StrideSum bytes;
    add_bytes(bytes, tensor);
    const int64_t first = address_of(tensor);
    extents.push_back({{base, first}, {base, first + bytes.reach()}, &argument, is_written});
  };
  for (const Named& argument : written) {
    check_elements_distinct(op, argument);
    add(argument, true);
  }
  for (const Named& argument : read) add(argument, false);

  std::ranges::stable_sort(extents, {}, &Extent::first);
  for (auto low = extents.begin(); low != extents.end(); ++low) {
    for (auto high = low + 1; high != extents.end() && high->first <= low->last; ++high) {
      if (low->is_written || high->is_written) check_disjoint(op, *high->argument, *low->argument);
    }
  }
}

void fill_unless_same(const at::Tensor& target, const at::Tensor& source) {
  if (!target.is_meta() && target.const_data_ptr() != source.const_data_ptr()) target.copy_(source);
}

void mark_changed(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
  if (!tensor.is_meta()) tensor.mutable_data_ptr();  // A lazy clone gets memory of its own.
}

}  // namespace opkiln::ops
