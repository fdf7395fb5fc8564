// gpt-oss's Harmony format, in which a reply is several messages:
//
//   <|start|>assistant<|channel|>analysis<|message|>The reasoning.<|end|>
//   <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
#pragma once

#include <opkiln/llm/vocabulary.h>

#include <span>

namespace opkiln::runtime {

// Parts a reply's bytes into reasoning and text. With any other vocabulary all is text.
class Channels {
 public:
  struct Bytes {
    std::string text;
    std::string reasoning;
  };

  Channels(const llm::Vocabulary& vocabulary, std::span<const int64_t> prompt);

  Bytes add(int64_t token, std::string_view piece);
  // The text of a reply that has ended without ever naming a channel, as one under a mask may.
  std::string rest() const;

 private:
  enum class Place : uint8_t { kText, kReasoning, kHeader };

  int64_t start_;
  int64_t channel_;
  int64_t message_;
  int64_t end_;
  Place place_ = Place::kText;
  std::string header_;
  std::optional<size_t> channel_at_;  // in the header
  std::optional<size_t> reply_at_;    // while the prompt's last header goes on
};

}  // namespace opkiln::runtime
