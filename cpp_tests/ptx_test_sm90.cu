// The sm_90a wrappers by themselves: two TMA copies through one barrier feed wgmma.

#include <gtest/gtest.h>

#include <memory>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

namespace opkiln::kernels::ptx {
namespace {

constexpr int kRows = Accumulators::kRows;
constexpr int kColumns = Accumulators::kColumns;

// [piece][row][k within the piece]
template <class T>
struct alignas(128) Factors {
  T a[2][kRows][8];
  T b[2][kColumns][8];
};

template <class T>
struct Problem {
  Factors<T> rounds[2];
  float sum[kRows][kColumns];
};

template <class T>
__global__ void add_two_products(Problem<T>* problem) {
  __shared__ Factors<T> factors;
  __shared__ Mbarrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    fence_proxy_async();
  }
  Accumulators sum;
  for (float& value : sum.values) value = NAN;  // which the first product must not add to
  for (int round = 0; round < 2; ++round) {
    __syncthreads();
    if (threadIdx.x == 0) {
      landed.arrive_expect_tx(sizeof(factors));
      cp_async_bulk(&factors, &problem->rounds[round], sizeof(factors), landed);
    }
    landed.wait(round);
    __syncwarp();
    wgmma_fence(sum);
    wgmma<T>(sum, SmemDescriptor(factors.a, sizeof(factors.a[0])).descriptor(0),
             SmemDescriptor(factors.b, sizeof(factors.b[0])).descriptor(0), round > 0);
    wgmma_commit_group();
    wgmma_wait_group<0>(sum);
  }
  for (int i = 0; i < Accumulators::kSize; ++i) {
    problem->sum[threadIdx.x / 32 * 16 + Accumulators::row_of(i)][Accumulators::column_of(i)] =
        sum.values[i];
  }
}

int value_at(int round, int row, int k) { return (round * 5 + row * row + k * 7) % 23 - 11; }

template <class T>
void expect_exact_products() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || !current_gpu().wgmma)
    GTEST_SKIP() << "needs wgmma";

  const auto host = std::make_unique<Problem<T>>();
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < kColumns * 16; ++i) {
      const int row = i / 16;
      const int k = i % 16;
      if (row < kRows) host->rounds[round].a[k / 8][row][k % 8] = value_at(round, row, k);
      host->rounds[round].b[k / 8][row][k % 8] = value_at(round + 2, row, k);
    }
  }
  Problem<T>* problem = nullptr;
  ASSERT_EQ(cudaMalloc(&problem, sizeof(*problem)), cudaSuccess);
  ASSERT_EQ(cudaMemcpy(problem, host.get(), sizeof(*problem), cudaMemcpyDefault), cudaSuccess);
  cuda::launch(add_two_products<T>, {.action = "the test", .blocks = 1, .threads = kWarpgroupSize},
               problem);
  ASSERT_EQ(cudaMemcpy(host.get(), problem, sizeof(*problem), cudaMemcpyDefault), cudaSuccess);
  cudaFree(problem);

  for (int i = 0; i < kRows * kColumns; ++i) {
    int expected = 0;
    for (int term = 0; term < 32; ++term) {
      expected += value_at(term / 16, i / kColumns, term % 16) *
                  value_at(term / 16 + 2, i % kColumns, term % 16);
    }
    ASSERT_EQ(host->sum[i / kColumns][i % kColumns], expected) << "element " << i;
  }
}

TEST(CudaPtx, MultipliesFloat16) { expect_exact_products<__half>(); }
TEST(CudaPtx, MultipliesBFloat16) { expect_exact_products<__nv_bfloat16>(); }

}  // namespace
}  // namespace opkiln::kernels::ptx
