// What the search relies on and no seed can be made to show: bin edges, extreme random numbers,
// and launch plans.

#include <gtest/gtest.h>

#include <random>

#include "kernels/core/cards.h"
#include "kernels/sampling/plan.h"

namespace opkiln::kernels::sampling {
namespace {

// Tries the scores on both sides of every edge.
template <class Weights>
void expect_windows_match_bins(float top, float temperature) {
  const Ranking ranking(1000);
  const Window all{lowest_rank(Weights::kLowestWeighted), highest_rank(top)};
  const ByMass<Weights> mass{Weights(top, temperature, ranking.mass_bits())};
  const auto bins = mass.weights.mass_bins();
  for (int step = 0; step <= kTailBin; ++step) {
    const float edge = bins.steps.start(step);
    for (const float score :
         {std::nextafter(edge, -INFINITY), edge, std::nextafter(edge, INFINITY)}) {
      const Rank rank = ranking.rank(score, step % 1000);
      if (!all.contains(rank)) continue;
      const int section = bins.bin(score, rank) / kSectionBins;
      const uint64_t grains = mass.in_grains(score, section);
      ASSERT_LT(grains, Grain::kLimit) << top << ' ' << score;
      ASSERT_EQ(grains << mass.grain().zero_bits(section), mass(score)) << top << ' ' << score;

      const Window window = bins.window(bins.bin(score, rank), all);
      ASSERT_TRUE(window.contains(rank) && window.may_contain(score)) << top << ' ' << score;
      ASSERT_EQ(bins.bin(score_of(window.low), 0), bins.bin(score_of(window.high), 0))
          << top << ' ' << score;
    }
  }
}

TEST(Bins, WindowsAndGrainsAreExactAtEveryEdge) {
  for (const float top : {1e-44f, 3e-38f, 2e-31f, 1e-30f, 0.3f, 1.0f, 8.0f, 13.37f, 1e9f, 3e38f}) {
    expect_windows_match_bins<ProbabilityWeights>(top, 1);
    for (const float temperature : {1e-40f, 0.01f, 0.7f, 1.0f, 50.0f, INFINITY}) {
      expect_windows_match_bins<LogitWeights>(top, temperature);
      expect_windows_match_bins<LogitWeights>(-top, temperature);
    }
  }
}

TEST(Bins, NarrowingIsolatesAnyRank) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 10000; ++trial) {
    const Rank rank = random() >> (trial % 40);
    Window window{rank / 3, ~Rank{0} - trial};
    for (int level = 0; level < ceil_div(64, RankBins::kBits); ++level) {
      const RankBins bins(window);
      ASSERT_LT(bins.bin(rank), RankBins::kCount);
      window = bins.window(bins.bin(0, rank), window);
    }
    ASSERT_TRUE(window.low == rank && window.high == rank);
  }
}

TEST(Ranking, MassesOfAWholeRowFit) {
  for (const int32_t vocabulary : {1, 2, 3, 4, 131071, 131072, 1 << 30}) {
    const Ranking ranking(vocabulary);
    EXPECT_LE(math::bit_width(vocabulary) + ranking.mass_bits(), 64);
    EXPECT_EQ(ranking.index_of(ranking.rank(-1, vocabulary - 1)), vocabulary - 1);
  }
}

// A row of {0.5, 0.4999, 1e-30}, which is all shortlist. The last has no mass.
struct ShortRow {
  Rank ranks[3] = {Ranking(3).rank(0.5f, 0), Ranking(3).rank(0.4999f, 1),
                   Ranking(3).rank(1e-30f, 2)};
  uint64_t totals[3] = {};

  static float top_score() { return 0.5f; }
  static bool gather(auto... /*unused*/) { return true; }
  static uint64_t tally(auto... /*unused*/) { return 0; }
  static uint64_t tally_maxima(auto... /*unused*/) { return 0; }
  static BinPair locate(auto... /*unused*/) { return {}; }
  Outcome conclude(const Decision<ProbabilityWeights>& decision, const Request& request) {
    const auto mass = decision.mass(request);
    for (int i = 0; i < 3; ++i) totals[i] = (i > 0 ? totals[i - 1] : 0) + mass(score_of(ranks[i]));
    return decision.make(request, {ranks, totals, 3});
  }
};

TEST(Search, BothEndsOfTheRandomNumberDrawWeightedTokens) {
  for (const float top_p : {1.0f, 0.99999994f}) {
    Request request({.vocabulary = 3, .top_p = {&top_p, 0}}, 0);
    ShortRow row;
    request.random = {0, 0};
    EXPECT_EQ(search<ProbabilityWeights>(row, request).token, 0);
    request.random = {UINT64_MAX, UINT64_MAX};
    EXPECT_EQ(search<ProbabilityWeights>(row, request).token, 1);
  }
}

TEST(Plan, EveryClusterHoldsItsRowWithinTheCardsLimits) {
  for (const Gpu& gpu : {kH100, kRtx5090}) {
    const int max_size = gpu.max_cluster_size;
    for (const int64_t batch : {1, 5, 16, 17, 300}) {
      for (int64_t bytes = 0; bytes < 5'000'000; bytes = bytes * 21 / 20 + 2) {
        const std::optional<Plan> plan = plan_cluster(gpu, batch, bytes, true);
        ASSERT_TRUE(plan || bytes > max_size * (gpu.shared_bytes - 32'448));
        if (!plan) continue;
        ASSERT_TRUE(plan->cluster_size >= 1 && plan->cluster_size <= max_size);
        ASSERT_GE(int64_t{16} * plan->packs_per_thread * kClusterThreads * plan->cluster_size,
                  bytes);
        ASSERT_LE(plan->shared_bytes, gpu.shared_bytes);
      }
    }
  }
}

TEST(Plan, UsualVocabulariesRunThreeBlocksToAMultiprocessor) {
  for (const int64_t vocabulary : {32000, 50257, 128256, 129280, 151936, 262144}) {
    EXPECT_LE(plan_cluster(kH100, 256, 4 * vocabulary, true).value().shared_bytes,
              kBytesForThreeBlocks);
  }
}

TEST(Plan, ThePortablePathFitsAConsumerCard) {
  EXPECT_LE(plan_block(4 * kMaxVocabulary).shared_bytes, kPortableSharedBytes);
}

}  // namespace
}  // namespace opkiln::kernels::sampling
