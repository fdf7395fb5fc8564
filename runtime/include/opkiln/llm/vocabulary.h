// What generation needs of a file's tokens: their text, and which of them end a reply.
#pragma once

#include <opkiln/gguf_header.h>

#include <map>
#include <set>

namespace opkiln::llm {

// GGUF's numbers for them.
enum class TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// A file with no `tokenizer.ggml.*` keys gives an empty one. It keeps no reference to the file.
struct OPKILN_API Vocabulary {
  Vocabulary() = default;
  explicit Vocabulary(const gguf::Header& header);

  // The token's bytes, which need not be whole characters. A control token has none.
  std::string_view piece(int64_t token) const;

  std::vector<std::string> pieces;
  std::vector<TokenType> types;             // corrected where converters have got them wrong
  std::map<std::string, int64_t> controls;  // by their names
  std::optional<int64_t> bos;
  std::optional<int64_t> eos;
  std::optional<int64_t> unknown;
  std::optional<int64_t> padding;
  std::set<int64_t> end_tokens;
  std::set<int64_t> suppressed_tokens;  // never to be drawn
  bool has_space_prefix = false;        // whether its encoder puts a space before each text
};

// The places of the tokens whose names say that they end a reply.
OPKILN_API std::set<int64_t> end_tokens_by_name(const std::vector<std::string_view>& names);

}  // namespace opkiln::llm
