// The runtime through its public API, on the small model and adapter of py_tests/stored.

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <opkiln/build.h>
#include <opkiln/gguf_file.h>
#include <opkiln/llm.h>

#include <filesystem>
#include <thread>

namespace opkiln::llm {
namespace {

using Replies = std::map<int64_t, std::vector<int64_t>>;

std::string stored(const char* name) {
  // The program may have been built in another checkout.
  const std::filesystem::path relative = std::filesystem::path("py_tests/stored/1") / name;
  return exists(relative) ? relative : OPKILN_SOURCE_DIR / relative;
}

Replies replies_of(Engine& engine) {
  Replies replies;
  while (engine.busy()) {
    for (const Output& output : engine.step())
      replies[output.request].push_back(output.token.value());
  }
  return replies;
}

Replies run_mixed(const Model& model, const EngineOptions& options) {
  Engine engine(model, options);
  const Adapter adapter = Adapter::load(model, stored("adapter"));
  for (int64_t i = 0; i < 12; ++i) {
    Request request{
        .prompt = std::vector<int64_t>(5 + 7 * (i / 2), 3), .max_tokens = 40, .seed = 1};
    if (i % 2 == 1) request.adapter = adapter;
    engine.add(request);
  }
  Replies replies = replies_of(engine);
  EXPECT_EQ(engine.stats().used_pages, 0);
  EXPECT_EQ(engine.stats().preemptions > 0, options.memory.has_value() && options.max_batch > 1);
  return replies;
}

void check_schedules_agree(at::Device device) {
  const Model model = Model::load(stored("model.gguf"), device, at::kFloat);
  const Replies alone = run_mixed(model, {.max_batch = 1, .graphs = false});
  ASSERT_EQ(alone.size(), 12);
  EXPECT_NE(alone.at(0), alone.at(1));
  const int64_t page = 2 * kPageSize * model.config().head_dim * 4;
  EXPECT_EQ(run_mixed(model, {.memory = 12 * page, .chunk = 9}), alone);

  std::array<std::thread, 3> threads;
  for (std::thread& thread : threads)
    thread = std::thread([&] { EXPECT_EQ(run_mixed(model, {}), alone); });
  for (std::thread& thread : threads) thread.join();
}

TEST(Engine, SchedulesAndThreadsAgree) { check_schedules_agree(at::kCPU); }

TEST(EngineCuda, SchedulesAndThreadsAgree) {
  if (!has_cuda() || !at::hasCUDA()) GTEST_SKIP() << "needs a GPU";
  check_schedules_agree(at::kCUDA);
}

TEST(Engine, DraftsChangeNoToken) {
  const Model model = Model::load(stored("model.gguf"), at::kCPU, at::kFloat);
  const auto run = [&](const EngineOptions& options, bool drafts) {
    Engine engine(model, options);
    engine.add({.prompt = {1, 2, 3, 1, 2, 3}, .max_tokens = 60, .temperature = 0});
    engine.add({.prompt = {4}, .max_tokens = 50, .seed = 1});
    Replies replies = replies_of(engine);
    EXPECT_EQ(engine.stats().accepted_tokens > 0, drafts);
    return replies;
  };
  const Replies plain = run({}, false);
  EXPECT_EQ(run({.draft = DraftSource::kNgram, .draft_tokens = 3}, true), plain);
  EXPECT_EQ(run({.draft = model.load_draft(stored("model.gguf")), .draft_tokens = 3}, true), plain);
}

TEST(Engine, TakesRequestsFromOneThreadWhileAnotherSteps) {
  Engine engine(Model::load(stored("model.gguf")));
  std::thread adder([&] {
    for (int64_t i = 0; i < 200; ++i) engine.add({.prompt = {i % 16}, .max_tokens = 3});
  });
  for (int ended = 0; ended < 200;) {
    for (const Output& output : engine.step()) ended += output.finish == Finish::kLength;
  }
  adder.join();
  EXPECT_FALSE(engine.busy());
}

TEST(Engine, RefusesWhatIsBad) {
  EXPECT_THROW(Model::load(stored("absent.gguf")), std::system_error);
  EXPECT_THROW(Model::load(stored("states.pt")), gguf::Error);
  EXPECT_THROW(Model::load(stored("model.gguf"), at::kCPU, at::kDouble), c10::ValueError);
  Engine engine(Model::load(stored("model.gguf")));
  EXPECT_THROW(engine.add({.prompt = {16}}), c10::ValueError);
  EXPECT_FALSE(engine.busy());
}

TEST(GgufFile, GivesTensorsThatOutliveIt) {
  const at::Tensor data = gguf::File(stored("model.gguf")).packed("token_embd.weight");
  EXPECT_EQ(data.sizes(), (at::IntArrayRef{16, 18}));
  EXPECT_GT(data.sum().item<int64_t>(), 0);
}

}  // namespace
}  // namespace opkiln::llm
