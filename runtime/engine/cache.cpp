#include "runtime/engine/cache.h"

#include "runtime/engine/device.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kLeastPages = 64;
// The default budget leaves this for a step's activations, its logits and the graphs.
constexpr int64_t kSpareBytes = int64_t{1} << 30;

std::vector<Shape> page_shapes(const Network& network) {
  std::vector<Shape> shapes;
  for (const auto [kv_heads, head_dim] : network.caches)
    shapes.push_back({llm::kPageSize, kv_heads, head_dim});
  return shapes;
}

}  // namespace

Cache::Cache(llm::Model model, std::optional<int64_t> budget)
    : model_(std::move(model)),
      budget_(budget),
      pages_(page_shapes(*model_.parts().network), 2,
             at::dtype(model_.dtype()).device(model_.device())),
      states_(model_.parts().network->state_shapes, 1,
              at::dtype(at::kFloat).device(model_.device())) {}

int64_t Cache::least_pages() const {
  return has_states()
             ? std::clamp<int64_t>(states_.unit_bytes() / pages_.unit_bytes(), 1, kLeastPages)
             : kLeastPages;
}

int64_t Cache::room() const {
  if (budget_) return *budget_;
  const int64_t bytes = free_memory(model_.device());
  const int64_t more = bytes - std::min(bytes / 2, kSpareBytes + bytes / 16);
  return model_.device().is_cpu() ? more : bytes_of(size()) + more;
}

CacheSize Cache::next_size(const CacheDemand& demand) const {
  const auto [needed, wanted, snapshots] = demand;
  const CacheSize now = size();
  const int64_t room = this->room();
  // torch keeps the memory of each smaller size, so the steps are few and large.
  CacheSize next = now;
  if (wanted.pages > now.pages)
    next.pages = std::max({wanted.pages + wanted.pages / 8, 2 * now.pages, least_pages()});
  if (wanted.states > now.states) {
    next.states = std::max(wanted.states, now.states + now.states / 2);
    // If both cannot have what they want, each gets the same share of it beyond what it needs.
    const CacheSize least{std::max(now.pages, needed.pages), std::max(now.states, needed.states)};
    const int64_t left = room - bytes_of(least);
    if (left < 0) {
      next.states = std::max<int64_t>(now.states, 1);
    } else if (bytes_of(next) > room) {
      const double share = double(left) / double(bytes_of(next) - bytes_of(least));
      next.states = least.states + int64_t(share * double(next.states - least.states));
    }
  }
  if (has_states() && bytes_of(next) < room) {
    // Snapshots take at most half of what is left.
    const int64_t most = std::min(wanted.states + snapshots,
                                  next.states + (room - bytes_of(next)) / 2 / states_.unit_bytes());
    if (most > next.states && (next.states > now.states || most > now.states + now.states / 4))
      next.states = most;
  }
  next.states = std::max(std::min(next.states, states_.limit()), now.states);
  next.pages = std::min(
      {next.pages, (room - bytes_of({0, next.states})) / pages_.unit_bytes(), pages_.limit()});
  const bool is_worthwhile = budget_ || next.pages >= now.pages + now.pages / 8 ||
                             (next.pages >= needed.pages && needed.pages > now.pages);
  if (next.pages < now.pages || !is_worthwhile) next.pages = now.pages;
  return next;
}

void Cache::grow(CacheSize size) {
  // Without one slot, pages would be of no use.
  states_.grow(std::min<int64_t>(size.states, 1));
  pages_.grow(size.pages);
  states_.grow(size.states);
}

void Cache::release() {
  pages_.release();
  states_.release();
}

void Cache::forget_refusal() {
  pages_.forget_refusal();
  states_.forget_refusal();
}

}  // namespace opkiln::runtime
