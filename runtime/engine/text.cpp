#include "runtime/engine/text.h"

#include <algorithm>
#include <utility>

#include "runtime/gguf/utf8.h"

namespace opkiln::runtime {

std::string TextStream::add(std::string_view piece, const std::vector<std::string>& stops,
                            bool is_last) {
  if (std::exchange(drops_space_, false) && piece.starts_with(' ')) piece.remove_prefix(1);
  std::string_view bytes = bytes_ += piece;
  take_utf8(bytes, held_, is_last);
  bytes_.erase(0, bytes_.size() - bytes.size());

  size_t end = std::string::npos;
  for (const std::string& stop : stops) end = std::min(end, held_.find(stop));
  has_stopped_ = end != std::string::npos;
  if (!has_stopped_) {
    const auto may_stop_at = [&](size_t at) {
      return !is_last && std::ranges::any_of(stops, [&](const std::string& stop) {
        return stop.starts_with(std::string_view(held_).substr(at));
      });
    };
    for (end = 0; end < held_.size() && !may_stop_at(end);) ++end;
  }
  std::string text = held_.substr(0, end);
  held_.erase(0, end);
  return text;
}

}  // namespace opkiln::runtime
