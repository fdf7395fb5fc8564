// Turns the bytes of tokens into whole UTF-8 text that ends before a stop string.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::runtime {

class TextStream {
 public:
  TextStream() = default;
  explicit TextStream(bool drops_first_space) : drops_space_(drops_first_space) {}

  // The text that is now certain. With `is_last` nothing is held back.
  std::string add(std::string_view piece, const std::vector<std::string>& stops, bool is_last);
  bool has_stopped() const { return has_stopped_; }

 private:
  std::string bytes_;  // the start of a character
  std::string held_;   // the start of a stop string
  bool drops_space_ = false;
  bool has_stopped_ = false;
};

}  // namespace opkiln::runtime
