// Generates greedy tokens from a model that `opkiln export` wrote, with no Python.
//
//   generate MODEL.pt2 COUNT TOKEN...
//
// Tokens are numbers, in and out. `opkiln generate --ids` shows those of a prompt. It stops
// early at one of the model's end tokens.

#include <ATen/ATen.h>
#include <opkiln/opkiln.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <charconv>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

namespace {

constexpr int64_t kChunk = 2048;

int64_t number(std::string_view text, int64_t low, int64_t high) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) {
    throw std::runtime_error(c10::str('"', text, "\" is not a number from ", low, " to ", high));
  }
  return value;
}

// From a list such as "3x10240 48x128x128", with `first` before each.
std::vector<std::vector<int64_t>> shapes_in(const std::string& list, int64_t first) {
  std::vector<std::vector<int64_t>> shapes;
  std::istringstream words(list);
  for (std::string word; words >> word;) {
    std::istringstream sizes(word);
    shapes.push_back({first});
    for (int64_t size = 0; sizes >> size; sizes.ignore()) shapes.back().push_back(size);
  }
  return shapes;
}

void generate(const std::vector<std::string>& words) {
  if (!std::filesystem::is_regular_file(words[0]))
    throw std::runtime_error("there is no file " + words[0]);
  torch::inductor::AOTIModelPackageLoader model(words[0]);
  const auto facts = model.get_metadata();
  if (facts.count("page_size") == 0)
    throw std::runtime_error(words[0] + " was not written by opkiln export");
  const auto fact = [&](const char* name) { return std::stoll(facts.at(name)); };
  const auto text = [&](const char* name) { return facts.count(name) > 0 ? facts.at(name) : ""; };
  const auto listed = [&](const char* name) {
    std::istringstream numbers(text(name));
    return std::set<int64_t>(std::istream_iterator<int64_t>(numbers), {});
  };
  const std::set<int64_t> ends = listed("end_tokens");
  const std::set<int64_t> suppressed = listed("suppressed_tokens");
  const auto longs = at::dtype(at::kLong).device(facts.at("AOTI_DEVICE_KEY"));
  const std::map<std::string, at::ScalarType> dtypes{
      {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}, {"float32", at::kFloat}};

  std::vector<int64_t> prompt;
  for (size_t i = 2; i < words.size(); ++i)
    prompt.push_back(number(words[i], 0, fact("vocabulary") - 1));
  const auto length = static_cast<int64_t>(prompt.size());
  if (length >= fact("context")) throw std::runtime_error("the prompt fills the model's context");
  const int64_t count = number(words[1], 1, fact("context") - length);

  // The inputs are the tokens, how many come before them, the page table, each attention layer's K
  // and V, and any recurrent states.
  const c10::InferenceMode for_inference;
  const int64_t pages = (length + count) / fact("page_size") + 1;
  std::vector<at::Tensor> inputs{{}, at::zeros(1, longs), at::arange(pages, longs).unsqueeze(0)};
  auto caches = shapes_in(text("caches"), pages);
  // Packages of format 1 have no list, but one shape for all layers.
  caches.resize(fact("layers"), {pages, fact("page_size"), fact("kv_heads"), fact("head_dim")});
  for (const auto& shape : caches) {
    for (int part = 0; part < 2; ++part)
      inputs.push_back(at::empty(shape, longs.dtype(dtypes.at(facts.at("dtype")))));
  }
  for (const auto& shape : shapes_in(text("states"), 1))
    inputs.push_back(at::empty(shape, longs.dtype(at::kFloat)));
  const auto next_token = [&](const at::Tensor& tokens) {
    inputs[0] = tokens.unsqueeze(0).clone();  // Compiled code expects aligned inputs.
    const at::Tensor logits = model.run(inputs)[0];
    for (const int64_t token : suppressed) logits.select(1, token).fill_(-INFINITY);
    inputs[1] += tokens.size(0);
    return std::get<0>(opkiln::sample(logits, /*temperature=*/0.0));
  };

  at::Tensor token;
  for (const at::Tensor& chunk : at::tensor(prompt).to(longs).split(kChunk))
    token = next_token(chunk);
  std::cout << "tokens:";
  for (int64_t step = 1; step <= count; ++step) {
    std::cout << ' ' << token.item<int64_t>() << std::flush;
    if (ends.count(token.item<int64_t>()) > 0) break;
    if (step < count) token = next_token(token);
  }
  std::cout << '\n';
}

}  // namespace

int main(int count, char** words) {
  if (count < 4) {
    std::cerr << "usage: generate MODEL.pt2 COUNT TOKEN...\n";
    return 2;
  }
  try {
    generate({words + 1, words + count});
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    std::cerr << "generate: " << message.substr(0, message.find('\n')) << '\n';
    return 1;
  }
}
