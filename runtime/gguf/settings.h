// All that a network's structure depends on: the architecture's keys, and the tensors' types and
// shapes. Whatever a model does not ask for is refused, since to ignore it could change the result.
#pragma once

#include <opkiln/gguf_file.h>

#include <map>
#include <set>

#include "runtime/message.h"

namespace opkiln::runtime {

struct StoredTensor {
  std::string name;
  int64_t type;
  std::vector<int64_t> shape;
};

class Settings {
 public:
  static Settings of(const gguf::File& file);

  // Exported programs store this text, so its form stays. It has a line for each fact:
  //
  //   architecture llama
  //   key block_count 32
  //   tensor output_norm.weight 0 4096      (the ggml type, then the shape)
  std::string to_text() const;
  static Settings from_text(std::string_view text);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw gguf::Error(join(path_, parts...));
  }

  const std::string& architecture() const { return architecture_; }

  // Keys are without the architecture's prefix. A number that is 0 counts as missing.
  std::optional<std::string> text(const std::string& key);
  double number(const std::string& key, std::optional<double> absent = {});
  int64_t count(const std::string& key, std::optional<int64_t> absent = {});
  // Of a key that has one count, or a list with one for each block.
  int64_t layer_count(const std::string& key, int64_t layer, std::optional<int64_t> absent = {});
  // The number for one block in such a list, if the key has a list.
  std::optional<double> listed(const std::string& key, int64_t layer);
  // None if the key is missing.
  std::vector<double> numbers(const std::string& key);
  // Refuses the file with `cause` unless the key is missing or has this value.
  void expect(const std::string& key, double value, std::string_view cause);
  void ignore(std::initializer_list<const char*> keys);

  bool has_tensor(const std::string& name) const { return tensors_.contains(name); }
  const StoredTensor& tensor(const std::string& name) const;
  // Checks its shape, and counts it as used.
  const StoredTensor& use(const std::string& name, at::IntArrayRef shape);
  // Those whose names begin so.
  void ignore_tensors(const std::string& start);

  void check_all_used() const;

 private:
  std::optional<double> find_number(const std::string& key);
  int64_t as_count(const std::string& key, double value) const;

  std::string path_ = "the model's description";
  std::string architecture_;
  std::map<std::string, std::string> keys_;
  std::map<std::string, StoredTensor> tensors_;
  std::set<std::string> used_;
};

// Throws a gguf::Error for a type that the operators do not take.
void check_has_kernels(const std::string& path, std::string_view tensor, int64_t type);

}  // namespace opkiln::runtime
