#include "runtime/engine/pages.h"

#include <algorithm>

namespace opkiln::runtime {

size_t PageManager::Hash::operator()(const Key& key) const {
  static_assert(std::has_unique_object_representations_v<Key>);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof(key)});
}

PageManager::Key PageManager::next_key(const PageList& list, std::span<const int64_t> tokens) {
  Key key{list.serials.empty() ? list.root : list.serials.back(), list.variant, {}};
  std::copy_n(tokens.begin() + list.published() * kPageSize, kPageSize, key.tokens.begin());
  return key;
}

void PageManager::grow(int64_t capacity) {
  for (int64_t page = capacity - 1; page >= this->capacity(); --page) empty_.push_back(page);
  pages_.resize(capacity);
}

PageList PageManager::match(std::span<const int64_t> tokens, uint64_t variant) {
  PageList list{.root = root_, .variant = variant};
  while (list.published() < std::ssize(tokens) / kPageSize) {
    const auto found = index_.find(next_key(list, tokens));
    if (found == index_.end()) break;
    Page& page = pages_[found->second];
    if (page.users++ == 0) idle_.erase(page.place);
    if (page.is_drafted && list.drafted == list.published()) ++list.drafted;
    list.pages.push_back(found->second);
    list.serials.push_back(page.serial);
  }
  return list;
}

void PageManager::extend(PageList& list, int64_t count) {
  for (; count > 0; --count) {
    if (empty_.empty()) {
      Page& oldest = pages_[empty_.emplace_back(idle_.front())];
      idle_.pop_front();
      index_.erase(oldest.key);
      oldest.serial = 0;
    }
    pages_[list.pages.emplace_back(empty_.back())] = {.users = 1};
    empty_.pop_back();
  }
}

void PageManager::publish(PageList& list, std::span<const int64_t> tokens) {
  while (list.published() < std::ssize(tokens) / kPageSize) {
    // If another page holds the same already, this one stays private and its successor follows
    // that.
    const auto [entry, is_new] =
        index_.emplace(next_key(list, tokens), list.pages[list.published()]);
    Page& page = pages_[entry->second];
    if (is_new) {
      page.key = entry->first;
      page.serial = ++last_serial_;
    }
    list.serials.push_back(page.serial);
  }
}

void PageManager::mark_drafted(PageList& list, int64_t tokens) {
  for (; list.drafted < std::min(tokens / kPageSize, list.published()); ++list.drafted)
    pages_[list.pages[list.drafted]].is_drafted = true;
}

void PageManager::shorten(PageList& list, int64_t count) {
  // From the end, since a page is of no use without those before it.
  for (; std::ssize(list.pages) > count; list.pages.pop_back()) {
    const int number = list.pages.back();
    Page& page = pages_[number];
    if (--page.users > 0) continue;
    if (page.serial == 0) {
      empty_.push_back(number);
    } else {
      page.place = idle_.insert(idle_.end(), number);
    }
  }
  list.serials.resize(std::min(count, list.published()));
  list.drafted = std::min(count, list.drafted);
}

void PageManager::forget() {
  for (const auto& [key, page] : index_) pages_[page].serial = 0;
  index_.clear();
  empty_.insert(empty_.end(), idle_.begin(), idle_.end());
  idle_.clear();
  root_ = ++last_serial_;
}

}  // namespace opkiln::runtime
