// Enough of JSON for an adapter's configuration and a safetensors header.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opkiln::runtime {

struct Json {
  enum class Kind : char { kNull, kBool, kNumber, kString, kArray, kObject };

  // Throws a gguf::Error that begins with `source`.
  static Json parse(std::string_view text, const std::string& source);

  // A member, or null.
  const Json& operator[](std::string_view name) const;

  Kind kind = Kind::kNull;
  double number = 0;  // of a bool too
  std::string text;
  std::vector<Json> items;  // of an array or an object
  std::string key;          // in the object that holds it
};

}  // namespace opkiln::runtime
