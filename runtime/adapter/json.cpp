#include "runtime/adapter/json.h"

#include <opkiln/gguf_header.h>

#include <algorithm>
#include <charconv>

#include "runtime/gguf/utf8.h"
#include "runtime/message.h"

namespace opkiln::runtime {
namespace {

class JsonParser {
 public:
  JsonParser(std::string_view text, const std::string& source)
      : all_(text), left_(text), source_(source) {}

  Json document() {
    skip("\xef\xbb\xbf");
    Json json = value(0);
    skip("");
    require(left_.empty());
    return json;
  }

 private:
  static constexpr int kMaxDepth = 32;

  void require(bool holds) const {
    if (holds) return;
    const auto line = 1 + std::count(all_.begin(), all_.end() - left_.size(), '\n');
    throw gguf::Error(join(source_, " is not JSON in UTF-8, at line ", line));
  }

  // After any white space.
  bool skip(std::string_view word) {
    left_.remove_prefix(std::min(left_.find_first_not_of(" \t\r\n"), left_.size()));
    const bool is_there = left_.starts_with(word);
    if (is_there) left_.remove_prefix(word.size());
    return is_there;
  }

  char next() {
    require(!left_.empty());
    const char letter = left_[0];
    left_.remove_prefix(1);
    return letter;
  }

  // After its opening quote. Each half of a surrogate pair becomes a letter, which no name needs.
  std::string string() {
    std::string text;
    for (char letter = next(); letter != '"'; letter = next()) {
      if (letter != '\\') {
        text += letter;
      } else if (letter = next(); letter != 'u') {
        const size_t at = std::string_view(R"("\/bfnrt)").find(letter);
        require(at != std::string_view::npos);
        text += "\"\\/\b\f\n\r\t"[at];
      } else {
        uint16_t unit = 0;
        const char* start = left_.data();
        require(left_.size() >= 4 && std::from_chars(start, start + 4, unit, 16).ptr == start + 4);
        left_.remove_prefix(4);
        append_utf8(text, unit);
      }
    }
    return text;
  }

  Json items(Json::Kind kind, std::string_view close, int depth) {
    require(depth < kMaxDepth);
    Json json{.kind = kind};
    if (skip(close)) return json;
    do {
      std::string key;
      if (kind == Json::Kind::kObject) {
        require(skip("\""));
        key = string();
        require(skip(":"));
      }
      json.items.emplace_back(value(depth + 1)).key = std::move(key);
    } while (skip(","));
    require(skip(close));
    return json;
  }

  Json value(int depth) {
    if (skip("null")) return {};
    if (skip("true")) return {.kind = Json::Kind::kBool, .number = 1};
    if (skip("false")) return {.kind = Json::Kind::kBool};
    if (skip("\"")) return {.kind = Json::Kind::kString, .text = string()};
    if (skip("[")) return items(Json::Kind::kArray, "]", depth);
    if (skip("{")) return items(Json::Kind::kObject, "}", depth);
    Json json{.kind = Json::Kind::kNumber};
    const auto [end, error] =
        std::from_chars(left_.data(), left_.data() + left_.size(), json.number);
    require(error == std::errc());
    left_.remove_prefix(end - left_.data());
    return json;
  }

  std::string_view all_;
  std::string_view left_;
  const std::string& source_;
};

}  // namespace

Json Json::parse(std::string_view text, const std::string& source) {
  return JsonParser(text, source).document();
}

const Json& Json::operator[](std::string_view name) const {
  static const Json null;
  const auto found = std::ranges::find(items, name, &Json::key);
  return found == items.end() ? null : *found;
}

}  // namespace opkiln::runtime
