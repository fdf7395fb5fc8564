// A network holds no tensor. As it is built it declares its weights here, each with a name and the
// way to make it from the file, and keeps their places in the list that it is later called with.
#pragma once

#include <functional>

#include "runtime/gguf/settings.h"

namespace opkiln::runtime {

// A place in the list of weights.
struct Weight {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
};

struct Recipe {
  std::string name;  // in a state dict
  int64_t type;      // ggml's, for packed bytes; otherwise kDense
  std::function<at::Tensor(const gguf::File&, at::TensorOptions)> make;

  static constexpr int64_t kDense = -1;
};

// How the rows of several matrices make one.
enum class Rows : uint8_t { kStacked, kInterleaved };

// The rows of a product's result that one of the file's matrices gives, for LoRA.
struct LoraTarget {
  int site;  // products of one input share a site
  int64_t site_rows;
  int64_t first_row;
  int64_t row_step;
  int64_t rows;
  int64_t columns;
  // If not 0, the file has the rows of each head of this size in the order of interleaved RoPE.
  int64_t permuted_head = 0;
};

class Loader {
 public:
  explicit Loader(Settings settings) : settings(std::move(settings)) {}

  // The matrices have one type. A single one stays a view of the file on the CPU.
  Weight packed(const std::string& name, const std::vector<StoredTensor>& matrices,
                Rows order = Rows::kStacked);
  Weight bias(const std::string& name, const std::vector<StoredTensor>& parts);
  Weight norm(const std::string& name, const std::string& stored, int64_t width);
  // It goes to the model's device, and keeps its dtype.
  Weight computed(const std::string& name, std::function<at::Tensor(const gguf::File&)> make);

  Settings settings;
  std::vector<Recipe> recipes;
  std::map<std::string, LoraTarget> lora_targets;  // by the name of the file's tensor
  int lora_sites = 0;

 private:
  Weight add(Recipe recipe);
};

}  // namespace opkiln::runtime
