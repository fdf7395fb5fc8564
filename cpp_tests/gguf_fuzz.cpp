// Fuzzes the GGUF header and vocabulary under ASan and UBSan: any bytes must give a header that
// lies within them or a gguf::Error, in little memory.
//
//   opkiln_gguf_fuzz [RUNS [SEED [FILE...]]]     mutates a small built-in file, and those given
//
// With -DOPKILN_LIBFUZZER and clang's -fsanitize=fuzzer, libFuzzer drives the same check.

#include <opkiln/llm/vocabulary.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

namespace {

using opkiln::gguf::Value;

int64_t accepted = 0;

void require(bool holds) {
  if (!holds) std::abort();
}

void visit(const Value& value) {
  if (value.kind() == Value::Kind::kArray) {
    for (const Value& element : value.elements()) visit(element);
  } else if (value.kind() == Value::Kind::kString) {
    require(std::string(value.text()) == value.text());
  } else {
    value.number();
  }
}

}  // namespace

// No input here is over a few MB, so a larger allocation has trusted a count.
extern "C" const char* __asan_default_options() {  // NOLINT(bugprone-reserved-identifier)
  return "max_allocation_size_mb=64:detect_leaks=0";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const opkiln::gguf::Header header(bytes, "fuzz.gguf");
  for (const std::string_view key : header.keys()) visit(*header.find(key));
  for (const opkiln::gguf::TensorInfo& tensor : header.tensors()) {
    int64_t expected = tensor.row_bytes;
    for (size_t i = 0; i + 1 < tensor.shape.size(); ++i) expected *= tensor.shape[i];
    require(std::ssize(tensor.data) == expected && tensor.data.begin() >= bytes.begin() &&
            tensor.data.end() <= bytes.end());
  }
  const opkiln::llm::Vocabulary vocabulary(header);
  for (const int64_t token : vocabulary.end_tokens) require(vocabulary.piece(token).size() <= size);
  ++accepted;
  return 0;
} catch (const opkiln::gguf::Error&) {
  return 0;
}

#ifndef OPKILN_LIBFUZZER
namespace {

struct Writer {
  template <class T>
  void put(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  }
  void put(const char* text) {
    put(uint64_t{std::strlen(text)});
    bytes += text;
  }
  template <class... Values>
  void line(Values... values) {
    (put(values), ...);
  }

  std::string bytes;
};

// It has every kind of value, and tensors of three types.
std::string small_file(const char* tokenizer) {
  constexpr uint64_t kOne = 1;
  Writer file{"GGUF"};
  file.line(3U, 3 * kOne, 10 * kOne);
  file.line("general.alignment", 4U, 32U);
  file.line("tokenizer.ggml.model", 8U, tokenizer);
  file.line("tokenizer.ggml.tokens", 9U, 8U, 6 * kOne, "<|im_end|>", "\u0120a", "<0xF0>", "\u2581b",
            "[PAD7]", "<\uff5cx\uff5c>");
  file.line("tokenizer.ggml.token_type", 9U, 5U, 6 * kOne, 3, 1, 6, 1, 4, 4);
  file.line("tokenizer.ggml.eos_token_id", 4U, 2U);
  file.line("tokenizer.ggml.suppress_tokens", 9U, 3U, kOne, int16_t{4});
  file.line("tokenizer.ggml.add_space_prefix", 7U, true);
  file.line("nested", 9U, 9U, 2 * kOne, 6U, kOne, 1.5F, 8U, kOne, "x");
  file.line("double", 12U, 2.5);
  file.line("long", 11U, int64_t{-1});
  file.line("norm", 1U, 8 * kOne, 0U, 0 * kOne);
  file.line("q4_0", 2U, 32 * kOne, 3 * kOne, 2U, 32 * kOne);
  file.line("q6_k", 3U, 256 * kOne, kOne, kOne, 14U, 96 * kOne);
  file.bytes.resize((file.bytes.size() + 31) / 32 * 32 + 96 + 210);
  return file.bytes;
}

void mutate(std::string& bytes, std::mt19937_64& random) {
  const size_t at = random() % bytes.size();
  const size_t length = std::min<size_t>(1 + random() % 8, bytes.size() - at);
  const uint64_t number = std::array{random() % 48, (uint64_t{1} << random() % 64) - random() % 2,
                                     ~(random() % 48), uint64_t{bytes.size() - at}}[random() % 4];
  switch (random() % 8) {
    case 0:
      return bytes.resize(at + 1);
    case 1:
      bytes.erase(at + 1, length);
      return;
    case 2:
      bytes.insert(at, bytes.substr(random() % bytes.size(), 4 * length));
      return;
    case 3:
    case 4:
      std::memcpy(&bytes[at], &number, length);
      return;
    default:
      bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
  }
}

// From an allocation of the exact size, so that ASan sees a read past the end.
void test(const std::string& bytes) {
  const std::vector<uint8_t> exact(bytes.begin(), bytes.end());
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
}

}  // namespace

int main(int count, char** words) {
  const int64_t runs = count > 1 ? std::atoll(words[1]) : 100000;
  std::mt19937_64 random(count > 2 ? std::atoll(words[2]) : 0);
  std::vector<std::string> seeds{small_file("gpt2"), small_file("llama")};
  for (int i = 3; i < count; ++i)
    seeds.push_back((std::ostringstream() << std::ifstream(words[i]).rdbuf()).str());
  for (const std::string& seed : seeds) test(seed);
  require(accepted == std::ssize(seeds));

  for (int64_t run = 0; run < runs; ++run) {
    std::string bytes = seeds[run % seeds.size()];
    for (uint64_t left = 1 + random() % 3; left > 0; --left) mutate(bytes, random);
    test(bytes);
  }
  std::cout << "gguf_fuzz: " << runs << " inputs, of which " << accepted << " opened\n";
}
#endif
