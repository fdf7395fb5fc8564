#include "runtime/engine/cache.h"

#include <c10/util/ScopeExit.h>

#include "runtime/engine/device.h"
#include "runtime/engine/windows.h"
#include "runtime/layers/mtp.h"

namespace opkiln::runtime {
namespace {

constexpr int64_t kLeastPages = 64;
// The default budget leaves this for a step's activations, its logits and the graphs.
constexpr int64_t kSpareBytes = int64_t{1} << 30;

Pool pool_of_pages(const Network& network, const Network* drafter, bool is_windowed,
                   at::TensorOptions like, const llm::EngineOptions& options) {
  const at::ScalarType own = like.dtype().toScalarType();
  const at::ScalarType dtype = options.cache_dtype.value_or(own);
  TORCH_CHECK_VALUE(dtype == own || dtype == at::kFloat8_e4m3fn,
                    "cache_dtype must be float8_e4m3fn or the model's ",
                    c10::getDtypeNames(own).first, ", but is ", c10::getDtypeNames(dtype).first);
  std::vector<Shape> shapes;
  for (const CacheShape& cache : network.caches) {
    if (cache.is_windowed == is_windowed)
      shapes.push_back({llm::kPageSize, cache.kv_heads, cache.head_dim});
  }
  if (drafter != nullptr && !is_windowed) {
    for (const CacheShape& cache : drafter->caches)
      shapes.push_back({llm::kPageSize, cache.kv_heads, cache.head_dim});
  }
  return {shapes, 2, like.dtype(dtype)};
}

std::vector<Shape> shapes_of_states(const Network& network, const Network* drafter) {
  std::vector<Shape> shapes = network.state_shapes;
  if (dynamic_cast<const MtpHead*>(drafter) != nullptr) shapes.push_back(drafter->state_shapes[0]);
  return shapes;
}

// torch keeps the memory of each smaller size, so the steps are few and large.
int64_t ample_size(int64_t now, int64_t wanted, int64_t least) {
  return wanted > now ? std::max({wanted + wanted / 8, 2 * now, least}) : now;
}

}  // namespace

Cache::Cache(const Network& network, const Network* drafter, at::TensorOptions like,
             const llm::EngineOptions& options)
    : network_(network),
      options_(options),
      device_(like.device()),
      pages_(pool_of_pages(network, drafter, /*is_windowed=*/false, like, options)),
      states_(shapes_of_states(network, drafter), 1, like.dtype(at::kFloat)),
      windows_(pool_of_pages(network, drafter, /*is_windowed=*/true, like, options)) {}

CacheSize Cache::size_for(int64_t tokens) const {
  const int64_t pages = pages_for(tokens);
  const int64_t most = pages_for_window(window()) + pages_for(std::min(options_.chunk, tokens));
  return {pages, has_states() ? 1 : 0, has_windows() ? std::min(pages, most) : 0};
}

int64_t Cache::max_tokens() const {
  const int64_t tokens = pages_.size() * kPageSize;
  const bool has_every_window = windows_.size() >= size_for(tokens).windows;
  return has_every_window ? tokens : windows_.size() * kPageSize;
}

int64_t Cache::least_pages() const {
  return has_states()
             ? std::clamp<int64_t>(states_.unit_bytes() / pages_.unit_bytes(), 1, kLeastPages)
             : kLeastPages;
}

int64_t Cache::room() const {
  if (options_.memory) return *options_.memory;
  const int64_t bytes = free_memory(device_);
  const int64_t more = bytes - std::min(bytes / 2, kSpareBytes + bytes / 16);
  return device_.is_cpu() ? more : bytes_of(size()) + more;
}

CacheSize Cache::next_size(const CacheDemand& demand) const {
  if (has_windows()) return next_size_with_windows(demand);
  const auto [needed, wanted, snapshots] = demand;
  const CacheSize now = size();
  const int64_t room = this->room();
  CacheSize next{ample_size(now.pages, wanted.pages, least_pages()), now.states};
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
  next.pages = if_worthwhile(
      pages_, std::min(next.pages, (room - bytes_of({0, next.states})) / pages_.unit_bytes()),
      needed.pages);
  return next;
}

CacheSize Cache::next_size_with_windows(const CacheDemand& demand) const {
  const auto [needed, wanted, snapshots] = demand;
  const CacheSize now = size();
  const int64_t room = this->room();
  const CacheSize least{.pages = std::max(now.pages, needed.pages),
                        .windows = std::max(now.windows, needed.windows)};
  CacheSize next{.pages = ample_size(now.pages, wanted.pages, kLeastPages),
                 .windows = ample_size(now.windows, wanted.windows, kLeastPages)};
  if (bytes_of(least) > room) {
    next = now;
  } else if (bytes_of(next) > room) {
    // Windows stop growing with a sequence, so any room beyond what is wanted goes to the pages. If
    // there is too little, each gets the same share of what it wants beyond what it needs.
    const CacheSize enough{.pages = std::max(least.pages, wanted.pages),
                           .windows = std::max(least.windows, wanted.windows)};
    const double share = bytes_of(enough) <= room ? 1
                                                  : double(room - bytes_of(least)) /
                                                        double(bytes_of(enough) - bytes_of(least));
    next.windows = least.windows + int64_t(share * double(enough.windows - least.windows));
    if (next.windows > now.windows && now.windows > 0)  // but not a few pages at a time
      next.windows += std::clamp<int64_t>((room - bytes_of(enough)) / 2 / windows_.unit_bytes(), 0,
                                          now.windows);
    if (pages_.unit_bytes() > 0) {
      next.pages =
          std::min(next.pages, (room - bytes_of({.windows = next.windows})) / pages_.unit_bytes());
    }
  }
  return {.pages = if_worthwhile(pages_, next.pages, needed.pages),
          .windows = if_worthwhile(windows_, next.windows, needed.windows)};
}

int64_t Cache::if_worthwhile(const Pool& pool, int64_t next, int64_t needed) const {
  const int64_t now = pool.size();
  next = std::min(next, pool.limit());
  const bool is_worthwhile =
      options_.memory || next >= now + now / 8 || (next >= needed && needed > now);
  return is_worthwhile ? std::max(next, now) : now;
}

void Cache::grow(CacheSize size) {
  keys_and_values_.clear();  // It would keep each old tensor until all have grown.
  const auto listing = c10::make_scope_exit([&] { list_tensors(); });
  // Without a window or one slot, pages would be of no use. But torch would keep the memory of a
  // single slot that is outgrown at once, so it comes first only if the pages leave no room.
  windows_.grow(size.windows);
  pages_.grow(size.pages);
  try {
    states_.grow(size.states);
  } catch (const c10::OutOfMemoryError&) {
    release();  // There was no slot, so the pages hold nothing.
    states_.grow(1);
    pages_.grow(size.pages);
  }
}

void Cache::list_tensors() {
  std::array next{pages_.tensors().begin(), windows_.tensors().begin()};
  for (const CacheShape& cache : network_.caches) {
    auto& pair = next[cache.is_windowed];
    keys_and_values_.insert(keys_and_values_.end(), pair, pair + 2);
    pair += 2;
  }
  draft_keys_and_values_ = {next[0], pages_.tensors().end()};
}

void Cache::release() {
  keys_and_values_.clear();
  for (Pool* pool : {&pages_, &states_, &windows_}) pool->release();
}

void Cache::forget_refusal() {
  for (Pool* pool : {&pages_, &states_, &windows_}) pool->forget_refusal();
}

}  // namespace opkiln::runtime
