#pragma once

#include <string>
#include <string_view>

namespace opkiln::runtime {

// Moves the whole characters of `bytes` to `text`, with U+FFFD for each stretch that is not UTF-8.
// What stays in `bytes` is the start of a character, unless `is_last`.
void take_utf8(std::string_view& bytes, std::string& text, bool is_last);

inline std::string as_utf8(std::string_view bytes) {
  std::string text;
  take_utf8(bytes, text, /*is_last=*/true);
  return text;
}

void append_utf8(std::string& text, char32_t code_point);

}  // namespace opkiln::runtime
