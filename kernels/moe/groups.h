// The pairs of a token and one of its experts, sorted by expert and cut into groups. A group is as
// many rows of x as a kernel multiplies at once. Only the GPU knows the counts.
//
//   places      0  1  2  3  4  5  6  7  8  9 10 | 11 12 | 13 14 15 16 17
//   expert      ───────────── 0 ─────────────── | ─ 2 ─ | ───── 5 ──────
//   list of 8   ◄────── group ───────►          |       | ◄── group ───►
//   list of 4                           ◄─────► | ◄───► |
#pragma once

#include <cstdint>

namespace opkiln::kernels::moe {

struct alignas(16) Group {
  int expert;
  int first;  // place
  int rows;
};

// There is a list for each size of group. An expert fills groups of the first size, and what is
// left goes to the smallest size that holds it.
struct GroupSizes {
  static constexpr int kMaxLists = 4;

  int lists;
  int rows[kMaxLists];  // falling
};

struct Groups {
  // The places of a pair with an id of -1, and with any other that is out of range.
  static constexpr int kSkipped = -1;
  static constexpr int kInvalid = -2;

  GroupSizes sizes;
  int capacity;  // of each list
  Group* lists;
  int* counts;  // of each list
  int* pairs;   // at each place
  int* places;  // of each pair
};

}  // namespace opkiln::kernels::moe
