#include "runtime/gguf/utf8.h"

#include <cstdint>

namespace opkiln::runtime {

void take_utf8(std::string_view& bytes, std::string& text, bool is_last) {
  while (!bytes.empty()) {
    const auto lead = static_cast<uint8_t>(bytes[0]);
    const size_t length = lead < 0x80   ? 1
                          : lead < 0xc2 ? 0
                          : lead < 0xe0 ? 2
                          : lead < 0xf0 ? 3
                          : lead < 0xf5 ? 4
                                        : 0;
    // The second byte's range rules out overlong forms, surrogates and what is past U+10FFFF.
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    size_t valid = 1;
    for (; valid < length && valid < bytes.size(); ++valid, low = 0x80, high = 0xbf) {
      const auto next = static_cast<uint8_t>(bytes[valid]);
      if (next < low || next > high) break;
    }
    if (valid < length && valid == bytes.size() && !is_last) return;
    text += valid == length ? bytes.substr(0, valid) : "\xef\xbf\xbd";
    bytes.remove_prefix(valid);
  }
}

void append_utf8(std::string& text, char32_t code_point) {
  const int more = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
  text += static_cast<char>((more == 0 ? 0 : 0xff80 >> more) | code_point >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code_point >> 6 * i & 63));
}

}  // namespace opkiln::runtime
