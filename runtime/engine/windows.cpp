#include "runtime/engine/windows.h"

#include <algorithm>
#include <utility>

namespace opkiln::runtime {
namespace {

// A sequence holds this much more than its window. Another can start only at the end of a page, and
// before the tokens that a chat template writes differently in the next turn.
constexpr int64_t kSlackPages = 2;

}  // namespace

int64_t pages_for_window(int64_t window) { return pages_for(window) + kSlackPages + 1; }

int64_t WindowManager::first_seen(int64_t position) const {
  return std::max<int64_t>(position + 1 - window_, 0) / kPageSize;
}

void WindowManager::grow(int64_t capacity) {
  for (int64_t page = capacity - 1; page >= this->capacity(); --page) empty_.push_back(page);
  pages_.resize(capacity);
}

WindowList WindowManager::match(const PageList& matched, int64_t length, int64_t common) {
  int64_t end = matched.published();
  for (int64_t place = end - 1; place >= first_seen(end * kPageSize); --place) {
    if (!index_.contains(matched.serials[place])) end = place;
  }
  WindowList list{.pages = std::vector<int>(end),
                  .first = first_seen(end * kPageSize),
                  .published = end,
                  .likely_starts = {end, std::max(matched.published(), common / kPageSize),
                                    length / kPageSize}};
  for (int64_t place = list.first; place < end; ++place) {
    Page& page = pages_[list.pages[place] = index_.at(matched.serials[place])];
    if (page.users++ == 0) idle_list(page).erase(page.place);
  }
  return list;
}

void WindowManager::slide(WindowList& list, int64_t position) {
  for (const int64_t first = first_seen(position - kSlackPages * kPageSize); list.first < first;
       ++list.first) {
    give_up(list.pages[list.first], std::ranges::any_of(list.likely_starts, [&](int64_t start) {
              return list.first >= first_seen((start - kSlackPages) * kPageSize) &&
                     list.first < start;
            }));
  }
}

void WindowManager::extend(WindowList& list, int64_t count) {
  for (; count > 0; --count) {
    if (empty_.empty()) {
      std::list<int>& idle = slid_.empty() ? kept_ : slid_;
      index_.erase(pages_[empty_.emplace_back(idle.front())].serial);
      idle.pop_front();
    }
    pages_[list.pages.emplace_back(empty_.back())] = {.users = 1};
    empty_.pop_back();
  }
}

void WindowManager::publish(WindowList& list, const PageList& global) {
  for (int64_t place = std::max(list.published, list.first); place < global.published(); ++place) {
    const uint64_t serial = global.serials[place];
    const auto [entry, is_new] = index_.emplace(serial, list.pages[place]);
    // An idle page with the same tokens gives way, since it may be the next to go.
    if (Page& twin = pages_[entry->second]; !is_new) {
      if (twin.users > 0) continue;
      idle_list(twin).erase(twin.place);
      pages_[list.pages[place]].is_kept = twin.is_kept;
      twin.serial = 0;
      empty_.push_back(std::exchange(entry->second, list.pages[place]));
    }
    pages_[entry->second].serial = serial;
  }
  list.published = global.published();
}

void WindowManager::release(WindowList& list) {
  for (; list.held() > 0; ++list.first) give_up(list.pages[list.first], /*keeps=*/true);
  list = {};
}

void WindowManager::give_up(int number, bool keeps) {
  Page& page = pages_[number];
  page.is_kept |= keeps;
  if (--page.users > 0) return;
  if (page.serial == 0) {
    empty_.push_back(number);
  } else {
    page.place = idle_list(page).insert(idle_list(page).end(), number);
  }
}

void WindowManager::forget() {
  for (const auto& [serial, page] : index_) pages_[page].serial = 0;
  index_.clear();
  for (std::list<int>* idle : {&slid_, &kept_}) {
    empty_.insert(empty_.end(), idle->begin(), idle->end());
    idle->clear();
  }
}

}  // namespace opkiln::runtime
