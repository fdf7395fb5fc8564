// Streams text from a GGUF file, with no Python and no export step.
//
//   stream MODEL.gguf TOKEN...
//
// The prompt is token numbers, which `opkiln generate --ids` shows. The reply is greedy.

#include <ATen/Context.h>
#include <opkiln/build.h>
#include <opkiln/llm.h>

#include <iostream>

int main(int count, char** words) try {
  if (count < 3) throw std::invalid_argument("usage: stream MODEL.gguf TOKEN...");
  opkiln::llm::Request request;
  request.temperature = 0;
  for (int i = 2; i < count; ++i) {
    std::istringstream word(words[i]);
    if (!(word >> request.prompt.emplace_back()) || !word.eof())
      throw std::invalid_argument(std::string(words[i]) + " is not a token's number");
  }

  const bool has_gpu = opkiln::has_cuda() && at::hasCUDA();
  opkiln::llm::Engine engine(opkiln::llm::Model::load(words[1], has_gpu ? at::kCUDA : at::kCPU));
  engine.add(request);
  while (engine.busy()) {
    for (const opkiln::llm::Output& output : engine.step()) {
      if (output.finish == opkiln::llm::Finish::kError) throw std::runtime_error(output.error);
      std::cout << output.text << std::flush;
    }
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  const std::string_view message = error.what();
  std::cerr << "stream: " << message.substr(0, message.find('\n')) << '\n';
  return 1;
}
