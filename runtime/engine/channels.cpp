#include "runtime/engine/channels.h"

#include <algorithm>

namespace opkiln::runtime {
namespace {

// -1 unless the vocabulary has the whole format.
int64_t marker(const llm::Vocabulary& vocabulary, const char* name) {
  const auto has = [&](const char* each) { return vocabulary.controls.contains(each); };
  const bool is_harmony = has("<|start|>") && has("<|channel|>") && has("<|message|>");
  return is_harmony && has(name) ? vocabulary.controls.at(name) : -1;
}

// A call of a tool names it in the header, as "to=functions.weather".
std::string recipient_in(std::string_view header) {
  const size_t at = header.find("to=");
  if (at == std::string_view::npos) return "";
  return std::string(header.substr(at, header.find(' ', at) - at)) + '\n';
}

}  // namespace

Channels::Channels(const llm::Vocabulary& vocabulary, std::span<const int64_t> prompt)
    : start_(marker(vocabulary, "<|start|>")),
      channel_(marker(vocabulary, "<|channel|>")),
      message_(marker(vocabulary, "<|message|>")),
      end_(marker(vocabulary, "<|end|>")) {
  const auto last = std::find(prompt.rbegin(), prompt.rend(), start_);
  if (last == prompt.rend()) return;
  for (const int64_t token : prompt.last(last - prompt.rbegin() + 1))
    add(token, vocabulary.piece(token));
  if (place_ == Place::kHeader && !channel_at_) reply_at_ = header_.size();
}

Channels::Bytes Channels::add(int64_t token, std::string_view piece) {
  const bool is_in_header = place_ == Place::kHeader;
  if (token == start_ || token == end_ || token == channel_) {
    if (!is_in_header || token != channel_) header_.clear();
    header_ += ' ';
    channel_at_ = token == channel_ ? std::optional(header_.size()) : std::nullopt;
    reply_at_.reset();
    place_ = Place::kHeader;
  } else if (token == message_ && is_in_header) {
    const std::string recipient = recipient_in(header_);
    const bool is_analysis = channel_at_ && header_.substr(*channel_at_).starts_with("analysis");
    place_ = is_analysis && recipient.empty() ? Place::kReasoning : Place::kText;
    reply_at_.reset();
    return {.text = recipient};
  } else if (is_in_header) {
    header_ += piece.empty() ? " " : piece;  // Other control tokens part words.
  } else {
    return place_ == Place::kText ? Bytes{.text = std::string(piece)}
                                  : Bytes{.reasoning = std::string(piece)};
  }
  return {};
}

std::string Channels::rest() const { return reply_at_ ? header_.substr(*reply_at_) : ""; }

}  // namespace opkiln::runtime
