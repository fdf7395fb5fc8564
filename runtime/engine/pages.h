// The page manager. It counts each page's users, and finds full pages by what they hold.
//
// A full page is known by its tokens and the serial number of the page before it, so the index is a
// trie and a match is exact. A page that nobody uses stays there until it is needed, the least
// recently used first.
#pragma once

#include <opkiln/llm/model.h>

#include <array>
#include <list>
#include <span>
#include <unordered_map>

namespace opkiln::runtime {

using llm::kPageSize;

inline int64_t pages_for(int64_t tokens) { return (tokens + kPageSize - 1) / kPageSize; }

// A sequence's pages, in order.
struct PageList {
  std::vector<int> pages;
  std::vector<uint64_t> serials;  // of those that are in the index
  int64_t drafted = 0;            // how many have a draft model's keys too
  uint64_t root = 0;
  uint64_t variant = 0;  // whatever else the keys depend on

  int64_t published() const { return std::ssize(serials); }
};

class PageManager {
 public:
  int64_t capacity() const { return std::ssize(pages_); }
  int64_t empty() const { return std::ssize(empty_); }
  int64_t available() const { return empty() + std::ssize(idle_); }

  void grow(int64_t capacity);
  // The full pages that `tokens` starts with, as far as they are known.
  PageList match(std::span<const int64_t> tokens, uint64_t variant);
  // Adds `count` of the available pages.
  void extend(PageList& list, int64_t count);
  // `tokens` are those that the pages hold, or will hold before any later launch reads them.
  void publish(PageList& list, std::span<const int64_t> tokens);
  // A draft model has read so many tokens.
  void mark_drafted(PageList& list, int64_t tokens);
  void shorten(PageList& list, int64_t count);
  void release(PageList& list) { shorten(list, 0); }
  // Nothing that pages hold now is found again.
  void forget();

 private:
  struct Key {
    uint64_t parent;
    uint64_t variant;
    std::array<int32_t, kPageSize> tokens;

    bool operator==(const Key&) const = default;
  };
  struct Hash {
    size_t operator()(const Key& key) const;
  };
  struct Page {
    int users = 0;
    bool is_drafted = false;
    uint64_t serial = 0;  // 0 if it is not in the index
    Key key{};
    std::list<int>::iterator place;  // among the idle ones
  };

  static Key next_key(const PageList& list, std::span<const int64_t> tokens);

  std::vector<Page> pages_;
  std::vector<int> empty_;
  std::list<int> idle_;
  std::unordered_map<Key, int, Hash> index_;
  uint64_t root_ = 1;
  uint64_t last_serial_ = 1;
};

}  // namespace opkiln::runtime
