// Text for error messages, with no dependence on torch.
#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>

namespace opkiln::runtime {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// With commas between the thousands.
inline std::string grouped(uint64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = static_cast<int>(digits.size()) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

// A name from a file, which may be of any length.
inline std::string in_quotes(std::string_view name) {
  constexpr size_t kMaxLength = 120;
  return join('\'', name.substr(0, kMaxLength), name.size() > kMaxLength ? "...'" : "'");
}

}  // namespace opkiln::runtime
