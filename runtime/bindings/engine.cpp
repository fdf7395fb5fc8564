#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <opkiln/llm/engine.h>

#include "runtime/bindings/bindings.h"

namespace opkiln::runtime {
namespace {

using c10::IValue;

// torch.cuda.synchronize() in another thread would fail during a capture, and spoil it. Holding the
// interpreter's lock keeps other threads from calling it. The library links no Python, so the two
// functions are looked up in the process.
void with_interpreter_lock(const std::function<void()>& body) {
  static auto* acquire = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Ensure"));
  static auto* release = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "PyGILState_Release"));
  if (acquire == nullptr || release == nullptr) return body();
  const auto releasing = c10::make_scope_exit([state = acquire()] { release(state); });
  body();
}

// An interrupt may strike as step() returns to Python. So its outputs are given again until the
// next call shows, by their number, that they arrived.
struct PythonEngine {
  llm::Engine engine;
  int64_t steps = 0;
  std::vector<llm::Output> last;
};

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;

// `integers` and `reals` are in the order of python/opkiln/llm/request.py. They are lists because
// torch runs Python code to convert a dict, and turns an interrupt there into another error.
int64_t add_request(const Handle<PythonEngine>& self, Integers prompt, const Integers& integers,
                    const Reals& reals, std::optional<int64_t> seed,
                    std::optional<int64_t> logprobs, const Integers& biased_tokens,
                    const Reals& biases, const std::optional<Integers>& stop_tokens,
                    std::vector<std::string> stop_strings, const std::optional<at::Tensor>& mask,
                    const std::optional<Handle<llm::Adapter>>& adapter) {
  llm::Request request{.prompt = std::move(prompt),
                       .max_tokens = integers.at(0),
                       .temperature = reals.at(0),
                       .top_k = integers.at(1),
                       .top_p = reals.at(1),
                       .min_p = reals.at(2),
                       .seed = seed,
                       .stop_strings = std::move(stop_strings),
                       .repetition_penalty = reals.at(3),
                       .presence_penalty = reals.at(4),
                       .frequency_penalty = reals.at(5),
                       .n = integers.at(2),
                       .logprobs = logprobs,
                       .prompt_logprobs = integers.at(3) != 0,
                       .mask = mask.value_or(at::Tensor())};
  if (stop_tokens) request.stop_tokens.emplace(stop_tokens->begin(), stop_tokens->end());
  for (size_t i = 0; i < biases.size(); ++i) request.logit_bias[biased_tokens.at(i)] = biases[i];
  if (adapter) request.adapter = (*adapter)->value;
  return self->value.engine.add(std::move(request));
}

// `source` is a llm::DraftSource, unless there is a `drafter`.
Handle<PythonEngine> make_engine(const Handle<llm::Model>& model, std::optional<int64_t> memory,
                                 int64_t chunk, int64_t max_batch,
                                 const std::optional<at::Tensor>& like_cache, int64_t source,
                                 const std::optional<Handle<llm::Model>>& drafter,
                                 std::optional<int64_t> draft_tokens) {
  llm::EngineOptions options{.memory = memory,
                             .chunk = chunk,
                             .max_batch = max_batch,
                             .around_capture = with_interpreter_lock,
                             .draft = static_cast<llm::DraftSource>(source),
                             .draft_tokens = draft_tokens};
  if (like_cache) options.cache_dtype = like_cache->scalar_type();
  if (drafter) options.draft = (*drafter)->value;
  return reading([&] { return bound(PythonEngine{llm::Engine(model->value, options)}); });
}

// As the fields of Python's Output.
IValue tuple_of(const llm::Output& output) {
  constexpr std::array kFinishes{"", "stop", "length", "error"};
  const auto text_or_none = [](std::string text) {
    return text.empty() ? IValue() : IValue(std::move(text));
  };
  IValue top;
  if (output.logprob) {
    c10::Dict<int64_t, double> likeliest;
    for (const auto& [token, logprob] : output.top_logprobs) likeliest.insert(token, logprob);
    top = likeliest;
  }
  const std::vector<float>& scores = output.prompt_logprobs;
  return c10::ivalue::Tuple::create(std::vector<IValue>{
      output.request, output.sample, output.token, output.text,
      text_or_none(kFinishes[static_cast<size_t>(output.finish)]), text_or_none(output.error),
      std::optional<double>(output.logprob), top,
      scores.empty() ? IValue() : IValue(std::vector<double>(scores.begin(), scores.end())),
      output.reasoning});
}

IValue run_step(const Handle<PythonEngine>& self, int64_t arrived) {
  auto& [engine, steps, last] = self->value;
  if (arrived == steps) {
    last = engine.step();
    ++steps;
  }
  c10::impl::GenericList outputs(c10::AnyType::get());
  for (const llm::Output& output : last) outputs.push_back(tuple_of(output));
  return outputs;
}

void bind_model(torch::Library& library) {
  library.class_<Bound<llm::Model>>("Model")
      .def_static(
          "of",
          [](const Handle<SharedNetwork>& network, std::vector<at::Tensor> weights,
             const at::Tensor& like, const Handle<SharedVocabulary>& vocabulary, std::string path) {
            TORCH_CHECK(weights.size() == network->value->recipes.size(), "weights are missing");
            // Graphs hold addresses, which an assignment to a module's `weight.data` must not
            // change.
            for (at::Tensor& weight : weights) weight = weight.detach();
            return bound(llm::Model({network->value, std::move(weights), like.scalar_type(),
                                     vocabulary->value, std::move(path)}));
          })
      .def("load_draft", [](const Handle<llm::Model>& model, const std::string& path) {
        return reading([&] { return bound(model->value.load_draft(path)); });
      });
  library.class_<Bound<llm::Adapter>>("Adapter")
      .def_static("load",
                  [](const Handle<llm::Model>& model, const std::string& path) {
                    return reading([&] { return bound(llm::Adapter::load(model->value, path)); });
                  })
      .def_static("from_peft", [](const Handle<llm::Model>& model, const std::string& config,
                                  const c10::Dict<std::string, at::Tensor>& given) {
        std::map<std::string, at::Tensor> tensors;
        for (const auto& entry : given) tensors[entry.key()] = entry.value();
        return reading(
            [&] { return bound(llm::Adapter::from_peft(model->value, config, tensors)); });
      });
}

}  // namespace

void bind_engine(torch::Library& library) {
  bind_model(library);
  using Self = const Handle<PythonEngine>&;
  library.class_<Bound<PythonEngine>>("Engine")
      .def_static("of", &make_engine)
      .def("add", &add_request)
      .def("step", &run_step)
      .def("cancel", [](Self self, int64_t request) { return self->value.engine.cancel(request); })
      .def("set_mask",
           [](Self self, int64_t request, int64_t sample, const std::optional<at::Tensor>& mask) {
             self->value.engine.set_mask(request, sample, mask.value_or(at::Tensor()));
           })
      .def("forget_prefixes", [](Self self) { self->value.engine.forget_prefixes(); })
      .def("release_memory", [](Self self) { self->value.engine.release_memory(); })
      .def("stats", [](Self self) {
        const llm::EngineStats stats = self->value.engine.stats();
        return std::vector{stats.running,         stats.waiting,        stats.pages,
                           stats.used_pages,      stats.cache_bytes,    stats.graphs,
                           stats.computed_tokens, stats.reused_tokens,  stats.preemptions,
                           stats.drafted_tokens,  stats.accepted_tokens};
      });
}

}  // namespace opkiln::runtime
