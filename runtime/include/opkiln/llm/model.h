// A GGUF model on a device, with its weights left packed.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/llm/vocabulary.h>

#include <memory>

namespace opkiln::llm {

// The tokens in a page of the cache.
inline constexpr int64_t kPageSize = 16;

// Where layers differ, the sizes are those of the last.
struct Config {
  std::string architecture;
  int64_t layers = 0;
  int64_t context = 0;
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t hidden = 0;  // of the MLP
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double epsilon = 0;
  double rope_base = 0;
  double rope_scale = 1;  // of the rotated queries and keys
  bool has_interleaved_rope = false;
  std::optional<int64_t> window;  // of the layers that have one
  int64_t experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_hidden = 0;
  // With LongRoPE, the most tokens of a sequence that takes its short factors.
  std::optional<int64_t> short_context;
};

// Copies share the weights. Any number of engines and threads may use one model.
class OPKILN_API Model {
 public:
  // `dtype` is that of activations and the cache: by default bfloat16 on a GPU and float32 on the
  // CPU. Throws a gguf::Error for a file that cannot run, and std::system_error for a missing one.
  static Model load(const std::string& path, at::Device device = at::kCPU,
                    std::optional<at::ScalarType> dtype = std::nullopt);

  // For EngineOptions::draft, with this model's device and dtype: a file that has an MTP head for
  // it and nothing else, or a smaller model. It throws as `load` does.
  Model load_draft(const std::string& path) const;

  const Config& config() const;
  const Vocabulary& vocabulary() const;
  at::Device device() const;
  at::ScalarType dtype() const;

  // For the library's own use.
  struct Parts;
  explicit Model(Parts parts);
  const Parts& parts() const { return *parts_; }

 private:
  std::shared_ptr<const Parts> parts_;
};

}  // namespace opkiln::llm
