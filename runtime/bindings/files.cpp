#include <ATen/ops/empty.h>
#include <opkiln/build.h>

#include "runtime/adapter/adapter.h"
#include "runtime/bindings/bindings.h"
#include "runtime/engine/cache.h"
#include "runtime/gguf/utf8.h"

namespace opkiln::runtime {
namespace {

using c10::IValue;
using gguf::File;
using Numbers = std::vector<int64_t>;
using Texts = std::vector<std::string>;

IValue to_python(const gguf::Value& value) {
  switch (value.kind()) {
    case gguf::Value::Kind::kBool:
      return value.integer() != 0;
    case gguf::Value::Kind::kInteger:
      return value.integer();
    case gguf::Value::Kind::kFloat:
      return value.number();
    case gguf::Value::Kind::kString:
      return std::string(value.text());
    default:
      c10::impl::GenericList list(c10::AnyType::get());
      list.reserve(value.size());
      for (const gguf::Value& element : value.elements()) list.push_back(to_python(element));
      return list;
  }
}

IValue facts_of(std::initializer_list<std::pair<const char*, IValue>> facts) {
  c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [name, value] : facts) dict.insert(name, value);
  return dict;
}

Numbers listed(const std::set<int64_t>& tokens) { return {tokens.begin(), tokens.end()}; }

void bind_file(torch::Library& library) {
  using Self = const Handle<File>&;
  library.class_<Bound<File>>("File")
      .def_static(
          "open",
          [](const std::string& path) { return reading([&] { return bound(File(path)); }); })
      .def("keys",
           [](Self self) {
             const std::vector<std::string_view>& keys = self->value.header().keys();
             return Texts(keys.begin(), keys.end());
           })
      .def("value",
           [](Self self, const std::string& key) {
             const std::optional<gguf::Value> value = self->value.header().find(key);
             return value ? to_python(*value) : IValue();
           })
      .def("names",
           [](Self self) {
             Texts names;
             for (const gguf::TensorInfo* tensor : self->value.tensors())
               names.emplace_back(tensor->name);
             return names;
           })
      .def("type_and_shape",
           [](Self self, const std::string& name) {
             const gguf::TensorInfo tensor = reading([&] { return self->value.tensor(name); });
             return std::tuple(tensor.type, tensor.shape);
           })
      .def("type_and_bytes",
           [](Self self, const std::string& name) {
             const gguf::TensorInfo tensor = reading([&] { return self->value.tensor(name); });
             return std::tuple(std::string(tensor.type_name), int64_t(tensor.data.size()));
           })
      .def("has_whole_rows",
           [](Self self, const std::string& name) {
             return reading([&] { return self->value.tensor(name).row_bytes >= 0; });
           })
      .def("dense",
           [](Self self, const std::string& name) {
             return reading([&] { return self->value.dense(name); });
           })
      .def("packed", [](Self self, const std::string& name) {
        return reading([&] { return self->value.packed(name); });
      });
}

// What the engine reads of a vocabulary: its pieces, joined, with their lengths; and its rules.
using VocabularyState = std::tuple<at::Tensor, Numbers, Numbers, Numbers, bool, Texts, Numbers>;

VocabularyState state_of(const llm::Vocabulary& vocabulary) {
  std::string joined;
  Numbers lengths;
  for (const std::string& piece : vocabulary.pieces) {
    joined += piece;
    lengths.push_back(std::ssize(piece));
  }
  Texts names;
  Numbers controls;
  for (const auto& [name, token] : vocabulary.controls) {
    names.push_back(as_utf8(name));
    controls.push_back(token);
  }
  at::Tensor bytes = at::empty({std::ssize(joined)}, at::dtype(at::kByte));
  std::ranges::copy(joined, bytes.mutable_data_ptr<uint8_t>());
  return {bytes,
          lengths,
          listed(vocabulary.end_tokens),
          listed(vocabulary.suppressed_tokens),
          vocabulary.has_space_prefix,
          names,
          controls};
}

SharedVocabulary vocabulary_from(const VocabularyState& state) {
  const auto& [stored, lengths, ends, suppressed, has_space_prefix, names, controls] = state;
  const at::Tensor bytes = stored.cpu().contiguous();
  std::string_view left(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  auto vocabulary = std::make_shared<llm::Vocabulary>();
  for (const int64_t length : lengths)
    left.remove_prefix(vocabulary->pieces.emplace_back(left.substr(0, length)).size());
  vocabulary->end_tokens = {ends.begin(), ends.end()};
  vocabulary->suppressed_tokens = {suppressed.begin(), suppressed.end()};
  vocabulary->has_space_prefix = has_space_prefix;
  for (size_t i = 0; i < names.size(); ++i) vocabulary->controls[names[i]] = controls.at(i);
  return vocabulary;
}

void bind_vocabulary(torch::Library& library) {
  using Self = const Handle<SharedVocabulary>&;
  library.class_<Bound<SharedVocabulary>>("Vocabulary")
      .def_static("of",
                  [](const Handle<File>& file) {
                    return reading([&] {
                      return bound<SharedVocabulary>(
                          std::make_shared<llm::Vocabulary>(file->value.header()));
                    });
                  })
      .def_static("end_tokens_by_name",
                  [](const Texts& names) {
                    return listed(llm::end_tokens_by_name({names.begin(), names.end()}));
                  })
      .def("facts",
           [](Self self) {
             const llm::Vocabulary& own = *self->value;
             return facts_of({{"bos", own.bos},
                              {"eos", own.eos},
                              {"unknown", own.unknown},
                              {"padding", own.padding},
                              {"end_tokens", listed(own.end_tokens)},
                              {"suppressed_tokens", listed(own.suppressed_tokens)},
                              {"has_text", !own.pieces.empty()}});
           })
      .def("types",
           [](Self self) {
             Numbers types;
             for (const llm::TokenType type : self->value->types)
               types.push_back(static_cast<int64_t>(type));
             return types;
           })
      .def_pickle([](Self self) { return state_of(*self->value); },
                  [](const VocabularyState& state) { return bound(vocabulary_from(state)); });
}

IValue config_of(const llm::Config& config) {
  return facts_of({{"name", config.architecture},
                   {"layers", config.layers},
                   {"context", config.context},
                   {"vocabulary", config.vocabulary},
                   {"width", config.width},
                   {"hidden", config.hidden},
                   {"heads", config.heads},
                   {"kv_heads", config.kv_heads},
                   {"head_dim", config.head_dim},
                   {"epsilon", config.epsilon},
                   {"rope_base", config.rope_base},
                   {"rope_scale", config.rope_scale},
                   {"is_interleaved", config.has_interleaved_rope},
                   {"window", config.window},
                   {"experts", config.experts},
                   {"experts_per_token", config.experts_per_token},
                   {"expert_hidden", config.expert_hidden},
                   {"short_context", config.short_context}});
}

void bind_network(torch::Library& library) {
  using Self = const Handle<SharedNetwork>&;
  library.class_<Bound<SharedNetwork>>("Network")
      .def_static("of",
                  [](const Handle<File>& file) {
                    return reading([&] { return bound(network_of(file->value)); });
                  })
      .def("config", [](Self self) { return config_of(self->value->config); })
      .def("description", [](Self self) { return self->value->description; })
      .def("cache_shapes",
           [](Self self) {
             std::vector<Numbers> shapes;
             for (const CacheShape& cache : self->value->caches)
               shapes.push_back({llm::kPageSize, cache.kv_heads, cache.head_dim});
             return shapes;
           })
      // Of one sequence in an engine with the default options.
      .def("cache_bytes",
           [](Self self, int64_t tokens, const at::Tensor& like, const at::Tensor& like_cache) {
             const llm::EngineOptions options{.cache_dtype = like_cache.scalar_type()};
             const Cache cache(*self->value, self->value->mtp_head.get(), like.options(), options);
             return cache.bytes_of(cache.size_for(tokens));
           })
      .def("has_mtp_head", [](Self self) { return self->value->mtp_head != nullptr; })
      .def("state_shapes", [](Self self) { return self->value->state_shapes; })
      .def("names_and_types",
           [](Self self) {
             std::vector<std::tuple<std::string, int64_t>> weights;
             for (const Recipe& recipe : self->value->recipes)
               weights.emplace_back(recipe.name, recipe.type);
             return weights;
           })
      .def("sources",
           [](Self self) {
             std::vector<std::tuple<Texts, bool>> sources;
             for (const Recipe& recipe : self->value->recipes)
               sources.emplace_back(recipe.sources, recipe.order == Rows::kInterleaved);
             return sources;
           })
      .def("convert_adapter",
           [](Self self, const Handle<File>& file, const std::string& folder) {
             c10::Dict<std::string, at::Tensor> tensors;
             for (const auto& [name, tensor] :
                  reading([&] { return gguf_factors(*self->value, file->value, folder); }))
               tensors.insert(name, tensor);
             return tensors;
           })
      // In the dtype and on the device of `like`.
      .def("load",
           [](Self self, const Handle<File>& file, int64_t index, const at::Tensor& like) {
             return reading(
                 [&] { return self->value->recipes.at(index).make(file->value, like.options()); });
           })
      .def_pickle(
          [](Self self) { return self->value->description; },
          [](const std::string& description) {
            return reading([&] { return bound(network_of(Settings::from_text(description))); });
          });
}

}  // namespace

void bind_files(torch::Library& library) {
  bind_file(library);
  bind_vocabulary(library);
  bind_network(library);
}

TORCH_LIBRARY_FRAGMENT(opkiln, library) {
  if (!matches_torch()) return;
  bind_files(library);
  bind_engine(library);
  define_decoder(library);
}

}  // namespace opkiln::runtime
