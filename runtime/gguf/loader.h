// A network holds no tensor. As it is built it declares its weights here, each with a name and the
// way to make it from the file, and keeps their places in the list that it is later called with.
// Each layer also declares what it keeps of a sequence.
#pragma once

#include <functional>

#include "runtime/gguf/settings.h"

namespace opkiln::runtime {

// A place in the list of weights.
struct Weight {
  int index = -1;

  explicit operator bool() const { return index >= 0; }
};

using Shape = std::vector<int64_t>;

// What a layer keeps for each token, as paged keys and values.
struct CacheShape {
  int64_t kv_heads;
  int64_t head_dim;
  bool is_windowed;  // whether only the model's window of them is read
};

// Places in the lists of those, and of what layers keep for each sequence.
struct CachePlace {
  int index;
  Weight k_scale;  // for a float8 cache, if the file has them
  Weight v_scale;
};
struct StatePlace {
  int index;
};

// How the rows of several matrices make one. A single matrix is interleaved by its two halves.
enum class Rows : uint8_t { kStacked, kInterleaved };

struct Recipe {
  std::string name;  // in a state dict
  int64_t type;      // ggml's, for packed bytes; otherwise kDense
  std::function<at::Tensor(const gguf::File&, at::TensorOptions)> make;
  // For packed bytes: the file's tensors that they hold.
  std::vector<std::string> sources;
  Rows order = Rows::kStacked;

  static constexpr int64_t kDense = -1;
};

// How a converter has reordered transformers' rows or columns. From `first` on, each [outer, inner]
// pieces of `size` have become [inner, outer].
struct HeadOrder {
  int64_t first = 0;
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t size = 1;
};

// The rows of a product's result that one of the file's matrices gives, for LoRA.
struct LoraTarget {
  int site;  // products of one input share a site
  int64_t site_rows;
  int64_t first_row;
  int64_t row_step;
  int64_t rows;
  int64_t columns;
  HeadOrder row_order;
  HeadOrder column_order;
  HeadOrder loaded_order;   // how the loader then reorders the file's rows
  bool is_float32 = false;  // whatever the model's dtype
  int64_t experts = 0;      // that each have factors; 0 for a plain matrix
  // [experts, rows], if transformers applies it to an update too. llama.cpp does not.
  Weight pefts_scale;
};

class Loader {
 public:
  explicit Loader(Settings settings) : settings(std::move(settings)) {}

  // The matrices have one type. A single stacked one stays a view of the file on the CPU.
  Weight packed(const std::string& name, const std::vector<StoredTensor>& matrices,
                Rows order = Rows::kStacked);
  Weight bias(const std::string& name, const std::vector<StoredTensor>& parts);
  Weight norm(const std::string& name, const std::string& stored, int64_t width);
  // As float32.
  Weight floats(const std::string& name, const std::string& stored, at::IntArrayRef shape);
  // It goes to the model's device, and keeps its dtype.
  Weight computed(const std::string& name, std::function<at::Tensor(const gguf::File&)> make);

  CachePlace cache(CacheShape shape);
  // Of float32, for one sequence.
  StatePlace state(Shape shape);

  Settings settings;
  std::vector<Recipe> recipes;
  std::map<std::string, LoraTarget> lora_targets;  // by the name of the file's tensor
  int lora_sites = 0;
  std::vector<CacheShape> caches;
  std::vector<Shape> states;

 private:
  Weight add(Recipe recipe);
};

}  // namespace opkiln::runtime
