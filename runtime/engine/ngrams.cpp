#include "runtime/engine/ngrams.h"

#include <algorithm>
#include <utility>

namespace opkiln::runtime {
namespace {

// Shorter matches come sooner, and are more often chance.
constexpr int64_t kLength = 3;

// Exact for vocabularies of up to 2^21. A collision would only give a wrong draft.
uint64_t key_of(std::span<const int64_t> ngram) {
  uint64_t key = 0;
  for (const int64_t token : ngram) key = key << 21 ^ token;
  return key;
}

}  // namespace

std::vector<int64_t> NgramIndex::continuation(std::span<const int64_t> text, int64_t count) {
  for (; read_ < std::ssize(text); ++read_) {
    if (read_ + 1 < kLength) continue;
    const int64_t latest = std::exchange(ends_[key_of(text.first(read_ + 1).last(kLength))], read_);
    // A passage that has matched so far is a better guide than the latest one.
    if (distance_ == 0 || text[read_] != text[read_ - distance_])
      distance_ = latest == 0 ? 0 : read_ - latest;
  }
  std::vector<int64_t> drafts(distance_ == 0 ? 0 : count);
  for (int64_t i = 0; i < std::ssize(drafts); ++i) drafts[i] = text.last(distance_)[i % distance_];
  return drafts;
}

}  // namespace opkiln::runtime
