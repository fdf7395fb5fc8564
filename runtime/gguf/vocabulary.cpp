#include <opkiln/llm/vocabulary.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <unordered_set>

#include "runtime/message.h"

namespace opkiln::llm {
namespace {

using Kind = gguf::Value::Kind;

constexpr std::string_view kSpace = "\u2581";  // SentencePiece's
constexpr std::string_view kWideBar = "\uff5c";

// A header names one or two end tokens, and a model may use others. llama.cpp knows them by name.
bool is_end_name(std::string_view name) {
  static const std::unordered_set<std::string_view> names{
      // Llama 3 and 4
      "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
      // Qwen, SmolLM and Phi
      "<|endoftext|>", "<|im_end|>", "<|end|>",
      // gpt-oss and Solar
      "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
      // Gemma
      "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
      // DeepSeek, and others
      "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
      "<end_of_utterance>",
      // In code models, what follows one of these is another file or padding.
      "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
      "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"};
  return names.contains(name);
}

// Older converters stored some control tokens, and the embedding's padding, as user-defined.
TokenType corrected(TokenType type, std::string_view name) {
  if (type == TokenType::kNormal || name.size() < 4) return type;
  const std::string_view inner = name.substr(1, name.size() - 2);
  if (name.starts_with("[PAD") && name.ends_with(']') && inner.size() > 3 &&
      inner.find_first_not_of("0123456789", 3) == std::string_view::npos)
    return TokenType::kUnused;
  const bool has_bars = (inner.starts_with('|') || inner.starts_with(kWideBar)) &&
                        (inner.ends_with('|') || inner.ends_with(kWideBar)) && inner != kWideBar;
  const bool looks_like_control =
      name.starts_with('<') && name.ends_with('>') && (has_bars || inner == "start_of_turn");
  return type == TokenType::kUserDefined && looks_like_control ? TokenType::kControl : type;
}

// GPT-2 spells each byte as a letter: a visible one as itself, and the others from U+0100 on.
std::string from_byte_letters(std::string_view name) {
  static const std::array<int, 0x800> byte_of = [] {
    std::array<int, 0x800> table{};
    table.fill(-1);
    for (int byte = 0, next = 0x100; byte < 256; ++byte) {
      const bool is_visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      table[is_visible ? byte : next++] = byte;
    }
    return table;
  }();
  std::string bytes;
  for (size_t i = 0; i < name.size(); ++i) {
    int letter = static_cast<uint8_t>(name[i]);
    if (letter >= 0x80) {
      if (letter >> 5 != 6 || ++i == name.size()) return std::string(name);
      letter = (letter & 31) << 6 | (name[i] & 63);
    }
    if (byte_of[letter] < 0) return std::string(name);
    bytes += static_cast<char>(byte_of[letter]);
  }
  return bytes;
}

std::string from_sentencepiece(std::string_view name) {
  if (uint8_t byte = 0; name.size() == 6 && name.starts_with("<0x") && name.ends_with('>') &&
                        std::from_chars(&name[3], &name[5], byte, 16).ptr == &name[5])
    return {static_cast<char>(byte)};
  std::string text(name);
  for (size_t at = 0; (at = text.find(kSpace, at)) != std::string::npos;)
    text.replace(at, kSpace.size(), 1, ' ');
  return text;
}

// The `tokenizer.ggml.*` keys.
class TokenKeys {
 public:
  explicit TokenKeys(const gguf::Header& header) : header_(header) {
    for (const gguf::Value& value : array("tokens", Kind::kString)) names.push_back(value.text());
    model = text("model");
  }

  std::vector<gguf::Value> array(const std::string& key, Kind kind) const {
    return header_.array(kPrefix + key, kind);
  }

  std::string_view text(const std::string& key) const {
    const auto value = header_.find(kPrefix + key, Kind::kString);
    return value ? value->text() : "";
  }

  // One past the vocabulary means none.
  std::optional<int64_t> special(const std::string& role, int64_t of_sentencepiece = -1) const {
    const auto stated = header_.find(kPrefix + role + "_token_id", Kind::kInteger);
    for (const int64_t token :
         {stated ? stated->integer() : -1, model == "llama" ? of_sentencepiece : -1}) {
      if (token >= 0 && (token < std::ssize(names) || names.empty())) return token;
    }
    return std::nullopt;
  }

  std::set<int64_t> listed(const std::string& key) const {
    std::set<int64_t> tokens;
    for (const gguf::Value& value : array(key, Kind::kInteger)) {
      const int64_t token = value.integer();
      if (token >= 0 && token < std::ssize(names)) tokens.insert(token);
    }
    return tokens;
  }

  bool has_space_prefix() const {
    if (const std::string_view scheme = text("metaspace.prepend_scheme"); !scheme.empty())
      return scheme != "never";
    const auto stated = header_.find(std::string(kPrefix) + "add_space_prefix", Kind::kBool);
    return stated ? stated->integer() != 0 : model == "llama";
  }

  std::vector<TokenType> types() const {
    const std::vector<gguf::Value> stated = array("token_type", Kind::kInteger);
    if (!stated.empty() && stated.size() < names.size()) {
      throw gguf::Error(runtime::join(header_.name(), " has ", runtime::grouped(names.size()),
                                      " tokens, but ", runtime::grouped(stated.size()),
                                      " values in ", kPrefix, "token_type"));
    }
    std::vector<TokenType> types(names.size(), TokenType::kNormal);
    for (size_t i = 0; i < names.size() && !stated.empty(); ++i)
      types[i] = corrected(static_cast<TokenType>(stated[i].integer()), names[i]);
    return types;
  }

  std::vector<std::string_view> names;
  std::string_view model;

 private:
  static constexpr const char* kPrefix = "tokenizer.ggml.";
  const gguf::Header& header_;
};

}  // namespace

std::set<int64_t> end_tokens_by_name(const std::vector<std::string_view>& names) {
  std::map<std::string_view, int64_t> found;
  for (int64_t token = 0; token < std::ssize(names); ++token) {
    if (is_end_name(names[token])) found[names[token]] = token;
  }
  const auto has_either = [&](const char* one, const char* other) {
    return found.contains(one) || found.contains(other);
  };
  // Here it ends the reasoning, and the answer follows.
  if (has_either("<|call|>", "<|calls|>") && has_either("<|return|>", "<|flush|>"))
    found.erase("<|end|>");
  // To Gemma it is an HTML tag.
  if (has_either("<end_of_turn>", "<|tool_response>")) found.erase("</s>");
  std::set<int64_t> tokens;
  for (const auto& [name, token] : found) tokens.insert(token);
  return tokens;
}

Vocabulary::Vocabulary(const gguf::Header& header) {
  const TokenKeys keys(header);
  unknown = keys.special("unknown", 0);
  bos = keys.special("bos", 1);
  eos = keys.special("eos", 2);
  padding = keys.special("padding");
  suppressed_tokens = keys.listed("suppress_tokens");
  has_space_prefix = keys.has_space_prefix();

  end_tokens = end_tokens_by_name(keys.names);
  end_tokens.merge(keys.listed("eos_token_ids"));
  if (eos) end_tokens.insert(*eos);
  for (const char* role : {"eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    if (const auto token = keys.special(role)) end_tokens.insert(*token);
  }

  types = keys.types();
  const bool is_known = keys.model == "gpt2" || keys.model == "llama" || keys.model == "gemma4";
  for (int64_t token = 0; token < std::ssize(types); ++token) {
    const std::string_view name = keys.names[token];
    // Qwen has an ordinary token named </s>.
    if (token == bos || token == eos || (end_tokens.contains(token) && name != "</s>"))
      types[token] = TokenType::kControl;
    if (types[token] == TokenType::kControl) controls.emplace(name, token);
    if (!is_known) continue;
    const TokenType type = types[token];
    if (type == TokenType::kControl || type == TokenType::kUnknown || type == TokenType::kUnused) {
      pieces.emplace_back();
    } else if (keys.model != "gpt2") {
      pieces.push_back(from_sentencepiece(name));
    } else {
      pieces.push_back(type == TokenType::kUserDefined ? std::string(name)
                                                       : from_byte_letters(name));
    }
  }
}

std::string_view Vocabulary::piece(int64_t token) const {
  return token >= 0 && token < std::ssize(pieces) ? std::string_view(pieces[token]) : "";
}

}  // namespace opkiln::llm
