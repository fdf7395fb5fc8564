// Times the engine from C++, on the rounds of requests that benchmarks/engine.py writes.
//
//   opkiln_engine_bench MODEL.gguf DEVICE < ROUNDS
//
// A line is a request, "max_tokens seed token...", and an empty one runs those before it. For each
// round it prints the seconds to the first token and to the last, and then each request's tokens.

#include <opkiln/llm.h>

#include <chrono>
#include <iostream>
#include <iterator>
#include <thread>

namespace {

using namespace opkiln::llm;
using Clock = std::chrono::steady_clock;

void run_round(Engine& engine, const std::vector<Request>& requests) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  const Clock::time_point start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  std::map<int64_t, std::vector<int64_t>> replies;
  for (const Request& request : requests) replies[engine.add(request)];
  double first = 0;
  while (engine.busy()) {
    for (const Output& output : engine.step()) {
      if (first == 0) first = seconds();
      replies[output.request].push_back(output.token.value());
    }
  }
  std::cout << first << ' ' << seconds() << '\n';
  for (const auto& [number, tokens] : replies) {
    std::copy(tokens.begin(), tokens.end(), std::ostream_iterator<int64_t>(std::cout, " "));
    std::cout << '\n';
  }
}

}  // namespace

int main(int count, char** words) try {
  if (count != 3) throw std::invalid_argument("usage: opkiln_engine_bench MODEL.gguf DEVICE");
  Engine engine(Model::load(words[1], at::Device(words[2])));
  std::vector<Request> requests;
  for (std::string line; std::getline(std::cin, line);) {
    if (line.empty()) {
      run_round(engine, std::exchange(requests, {}));
      continue;
    }
    Request request{.temperature = 0.8, .top_k = 50, .top_p = 0.95};
    request.stop_tokens.emplace();
    std::istringstream numbers(line);
    numbers >> request.max_tokens >> request.seed.emplace();
    request.prompt.assign(std::istream_iterator<int64_t>(numbers), {});
    requests.push_back(std::move(request));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
