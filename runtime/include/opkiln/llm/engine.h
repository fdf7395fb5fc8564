// Serves many requests on one model, by continuous batching. docs/engine.md has the rules.
#pragma once

#include <opkiln/llm/adapter.h>

#include <functional>
#include <variant>

namespace opkiln::llm {

struct Request {
  std::vector<int64_t> prompt;
  int64_t max_tokens = 256;  // 0 only reads the prompt, for its log-probabilities

  // The settings of opkiln::sample_seeded. Without a seed, torch's generator draws one.
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  std::optional<int64_t> seed;

  // By default the model's end tokens. The one that ends the request is its last.
  std::optional<std::set<int64_t>> stop_tokens;
  // The text ends before the first of these. A control token's name also stops at that token.
  std::vector<std::string> stop_strings;

  double repetition_penalty = 1;  // for tokens of the prompt and the reply
  double presence_penalty = 0;    // these two for those of the reply
  double frequency_penalty = 0;
  std::map<int64_t, double> logit_bias;

  int64_t n = 1;  // samples, which share the prompt

  // Asks for each token's log-probability, and for this many of the likeliest beside it.
  std::optional<int64_t> logprobs;
  bool prompt_logprobs = false;

  // The tokens that may be drawn, until Engine::set_mask changes them: bool [vocabulary], or int32
  // with a bit for each token, as llguidance and XGrammar write it.
  at::Tensor mask;
  std::optional<Adapter> adapter;
};

enum class Finish : uint8_t {
  kNone,    // it goes on
  kStop,    // by a stop token or a stop string
  kLength,  // by max_tokens or the model's context
  kError,
};

// One step of one sample.
struct Output {
  int64_t request = 0;
  int64_t sample = 0;
  std::optional<int64_t> token;  // none with an error, or if max_tokens is 0
  // Whole UTF-8. What may become a character or a stop string comes with a later token.
  std::string text;
  Finish finish = Finish::kNone;
  std::string error;

  // The model's own, before penalties, masks and the sampler's settings.
  std::optional<float> logprob;
  std::vector<std::pair<int64_t, float>> top_logprobs;
  // Of each token of the prompt after its first. They come with the first output of sample 0.
  std::vector<float> prompt_logprobs;
  // What gpt-oss writes on its analysis channel, which is not in `text`.
  std::string reasoning;
};

enum class DraftSource : uint8_t {
  kAuto,  // the MTP head in the model's file, if it has one
  kNone,
  kNgram,  // repeats of a request's own text
};

struct EngineOptions {
  // The cache's budget in bytes. With one, the cache grows to keep the prefixes of ended requests.
  // Without, it grows only for requests that run, and as far as free memory allows.
  std::optional<int64_t> memory;
  int64_t chunk = 2048;     // the most tokens of prompts in a step
  int64_t max_batch = 512;  // the most samples that run at once

  // Whether decode steps on a GPU are captured in CUDA graphs. CUDA refuses cudaDeviceSynchronize
  // to every thread during a capture. If other threads call it, `around_capture` can keep them
  // out, as by a lock, while it runs the function that it is given.
  bool graphs = true;
  std::function<void(const std::function<void()>&)> around_capture;

  // at::kFloat8_e4m3fn keeps keys and values in 8 bits. By default they have the model's dtype.
  std::optional<at::ScalarType> cache_dtype;

  // For speculative decoding, which leaves the tokens as they are. A model is from
  // Model::load_draft.
  std::variant<DraftSource, Model> draft = DraftSource::kAuto;
  // How many tokens a step drafts, from 1 to 7. By default as many as pay, which may be none.
  std::optional<int64_t> draft_tokens;
};

struct EngineStats {
  int64_t running = 0;  // samples
  int64_t waiting = 0;
  int64_t pages = 0;       // that the cache has, apart from those of windowed layers
  int64_t used_pages = 0;  // by running samples
  int64_t cache_bytes = 0;
  int64_t graphs = 0;
  // Since the engine was made:
  int64_t computed_tokens = 0;
  int64_t reused_tokens = 0;  // found in a shared prefix
  int64_t preemptions = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;  // of those
};

// Any thread may call any function, on any current stream. They take turns.
class OPKILN_API Engine {
 public:
  explicit Engine(Model model, EngineOptions options = {});
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  // Returns the request's number. A bad one throws a c10::ValueError that names the field.
  int64_t add(Request request);
  // Ends all of its samples, with no further output. Returns whether any had not ended.
  bool cancel(int64_t request);
  // For the sample's next tokens. An undefined tensor allows all.
  void set_mask(int64_t request, int64_t sample, const at::Tensor& mask);

  bool busy() const;
  // Runs the model once, unless accepted drafts have tokens ready. A sample gets at most one token,
  // and none while its prompt is read. If it throws, as for want of memory, no request is lost, and
  // a later step goes on.
  std::vector<Output> step();

  // Later requests share no prefix with earlier ones.
  void forget_prefixes();
  // Gives the cache back to torch's allocator. Requests that run are read again at the next step.
  void release_memory();
  EngineStats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace opkiln::llm
