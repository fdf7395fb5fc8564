// The header of a GGUF file. It views the file's bytes, so a large array costs nothing until read.
#pragma once

#include <opkiln/export.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace opkiln::gguf {

// A file, a key or a tensor cannot be used. The message names it, and is valid UTF-8.
class OPKILN_API Error : public std::runtime_error {
 public:
  explicit Error(std::string_view message);
};

// The value of a key.
class OPKILN_API Value {
 public:
  enum class Kind : uint8_t { kBool, kInteger, kFloat, kString, kArray };

  // `bytes` is a checked value of the file's type `type`.
  Value(uint32_t type, std::string_view bytes) : type_(type), bytes_(bytes) {}

  Kind kind() const;
  // Each is for its own kind. A bool is also an integer, and an integer also a number.
  int64_t integer() const;
  double number() const;
  std::string_view text() const;
  uint64_t size() const;
  std::vector<Value> elements() const;

 private:
  uint32_t type_;
  std::string_view bytes_;
};

struct TensorInfo {
  std::string_view name;
  int64_t type;                // ggml's id
  std::vector<int64_t> shape;  // in values, in torch's order
  int64_t row_bytes;           // -1 if blocks run across its rows, as some of ComfyUI's do
  std::string_view data;
  std::string_view type_name;  // such as "Q4_K"
};

class OPKILN_API Header {
 public:
  // Checks every count and offset against `bytes`, which must outlive it. `name` is for messages.
  Header(std::string_view bytes, std::string name);

  const std::string& name() const { return name_; }
  const std::vector<std::string_view>& keys() const { return keys_; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

  std::optional<Value> find(std::string_view key) const;
  // These throw if the key has another kind of value. A missing array is empty.
  std::optional<Value> find(std::string_view key, Value::Kind kind) const;
  std::vector<Value> array(std::string_view key, Value::Kind element) const;

 private:
  std::string name_;
  std::vector<std::string_view> keys_;
  std::unordered_map<std::string_view, Value> values_;
  std::vector<TensorInfo> tensors_;
};

}  // namespace opkiln::gguf
