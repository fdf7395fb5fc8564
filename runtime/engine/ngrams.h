// Drafts from a sequence's own text (prompt lookup): where its last tokens have occurred before,
// what followed them there.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace opkiln::runtime {

class NgramIndex {
 public:
  // `count` tokens, or none. From call to call `text` may only grow.
  std::vector<int64_t> continuation(std::span<const int64_t> text, int64_t count);

 private:
  std::unordered_map<uint64_t, int64_t> ends_;  // of each n-gram's latest occurrence
  int64_t read_ = 0;
  int64_t distance_ = 0;  // back to the passage that is being repeated, or 0
};

}  // namespace opkiln::runtime
