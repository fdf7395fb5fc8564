// One sample of one request, from its prompt to its last token.
#pragma once

#include <opkiln/llm/engine.h>

#include "runtime/adapter/adapter.h"
#include "runtime/engine/channels.h"
#include "runtime/engine/drafting.h"
#include "runtime/engine/pages.h"
#include "runtime/engine/states.h"
#include "runtime/engine/text.h"
#include "runtime/engine/windows.h"

namespace opkiln::runtime {

// A running sequence's, for engine/recurrence.h. Places count tokens.
struct RecurrentState {
  int slot = kNoSlot;
  int initial_slot = kNoSlot;  // of its next work
  int spare = kNoSlot;         // for the state after a step's drafts
  int64_t snapshot = 0;        // the place of its reply's last one
  int64_t fork = 0;            // where its prompt leaves snapshots
  int64_t prompt_end = 0;
  int64_t admitted = 0;  // the step
  uint64_t reply_serial = 0;
  // A snapshot whose page is not in the index yet, since its last token is still on the device.
  struct {
    int slot = kNoSlot;
    int64_t pages = 0;
    bool is_of_reply = false;
  } unpublished;
};

// A token that has reached the host, and not yet the caller.
struct Drawn {
  std::optional<int64_t> token;  // none if the logits allowed none
  std::optional<float> logprob;
  std::vector<std::pair<int64_t, float>> top_logprobs;
  bool follows_draft = false;
  bool follows_last_draft = false;
  // Whether the lack of a token may be a wrong draft's doing, whose NaN reached the rows before it.
  bool is_in_doubt = false;
  StateRow state;
};

struct Sequence {
  // For a request that `checked` has passed.
  Sequence(const llm::Model& model, std::shared_ptr<const llm::Request> given, int64_t id,
           int64_t sample);

  int64_t prompt_length() const { return std::ssize(request->prompt); }
  // These count a token that is drawn, but has not reached the host.
  int64_t length() const { return std::ssize(tokens) + (drawn_row >= 0); }
  int64_t generated() const { return length() - prompt_length(); }
  bool is_decoding() const { return length() - computed - unsettled == 1 && generated() > 0; }
  bool needs_scores() const { return scored < std::ssize(prompt_logprobs); }
  bool needs_long_rope() const { return length() > short_context; }
  bool has_penalties() const {
    return request->repetition_penalty != 1 || request->presence_penalty != 0 ||
           request->frequency_penalty != 0;
  }
  // Sequences can share keys only if this is the same.
  uint64_t variant() const { return 2 * (adapter() ? adapter()->serial : 0) + needs_long_rope(); }
  const llm::Adapter::Parts* adapter() const {
    return request->adapter ? request->adapter->parts().get() : nullptr;
  }

  // Takes the next token, and says what it gives and whether it is the last.
  llm::Output accept(int64_t token, const llm::Vocabulary& vocabulary);
  llm::Output fail(std::string error);

  std::shared_ptr<const llm::Request> request;
  int64_t id;
  int64_t sample;
  int64_t seed;
  int64_t max_tokens;  // within the context, and at least 1
  int64_t short_context;

  std::vector<int64_t> tokens;  // the prompt and the reply
  int64_t drawn_row = -1;       // where its next token is among those being drawn
  int64_t computed = 0;         // tokens whose keys are in its pages, or have been launched
  // Accepted drafts after those. A recurrent state cannot go back to them, so they are read again.
  int64_t unsettled = 0;
  std::vector<Drawn> drawn;  // the next one last
  Drafting drafting;
  PageList pages;
  WindowList window;
  RecurrentState state;
  int64_t replanned_at = 0;  // its length when the cache was last divided anew for it
  bool has_ended = false;

  at::Tensor mask;                        // uint8, a bit for each token
  std::unordered_map<int64_t, int> seen;  // with penalties: each token's count in the reply
  std::vector<float> prompt_logprobs;
  int64_t scored = 0;  // how many of those are known
  Channels channels;
  TextStream text;
  TextStream reasoning;
};

// Throws a c10::ValueError that names a bad field. The result has a seed, and its mask as bits.
llm::Request checked(llm::Request request, const llm::Model& model);
at::Tensor mask_bits(const at::Tensor& mask, int64_t vocabulary);

}  // namespace opkiln::runtime
