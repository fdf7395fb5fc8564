// The pages of windowed layers. A sequence holds only those that its next tokens can see.
//
// A full one is known by the serial number of the global page with the same tokens, so a prefix is
// shared up to a place whose whole window is still there. A page that slides out of a window is the
// first to be used again, unless it is in the window before a likely start of another request:
//
//   - where its sequence started from, or parts from another,
//   - at the end of the prompt, for further samples and for a chat's next turn, or
//   - at the end of the reply.
#pragma once

#include "runtime/engine/pages.h"

namespace opkiln::runtime {

// A sequence's. Places count pages.
struct WindowList {
  std::vector<int> pages;  // by place; those before `first` are no longer its own
  int64_t first = 0;
  int64_t published = 0;
  std::array<int64_t, 3> likely_starts{};

  int64_t held() const { return std::ssize(pages) - first; }
};

// The most pages that a sequence holds between two chunks of its prompt, or while it decodes.
int64_t pages_for_window(int64_t window);

class WindowManager {
 public:
  explicit WindowManager(int64_t window) : window_(window) {}

  int64_t capacity() const { return std::ssize(pages_); }
  // Those that can be taken with no loss of a likely start, and at all.
  int64_t spare() const { return std::ssize(empty_) + std::ssize(slid_); }
  int64_t available() const { return spare() + std::ssize(kept_); }

  void grow(int64_t capacity);
  // The window at the end of the longest start of `matched` that has one. `length` is the
  // sequence's tokens, of which it shares `common` with the next in line.
  WindowList match(const PageList& matched, int64_t length, int64_t common);
  // Gives up the pages that no token from `position` on can see.
  void slide(WindowList& list, int64_t position);
  // Adds `count` of the available pages.
  void extend(WindowList& list, int64_t count);
  // As far as the sequence's global pages have been.
  void publish(WindowList& list, const PageList& global);
  void release(WindowList& list);
  void forget();

 private:
  struct Page {
    int users = 0;
    uint64_t serial = 0;  // 0 if it is not in the index
    bool is_kept = false;
    std::list<int>::iterator place;  // among the idle ones
  };

  // The first page that the token at `position` sees.
  int64_t first_seen(int64_t position) const;
  std::list<int>& idle_list(const Page& page) { return page.is_kept ? kept_ : slid_; }
  void give_up(int number, bool keeps);

  int64_t window_;
  std::vector<Page> pages_;
  std::vector<int> empty_;
  // Idle pages that are in the index, the least recently used first.
  std::list<int> slid_;
  std::list<int> kept_;
  std::unordered_map<uint64_t, int> index_;
};

}  // namespace opkiln::runtime
