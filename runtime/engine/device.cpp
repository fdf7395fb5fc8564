#include "runtime/engine/device.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

#if OPKILN_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#endif

namespace opkiln::runtime {
namespace {

using at::Tensor;

Tensor pinned_like(const Tensor& tensor) {
  return at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true));
}

// Calls `launch` with the pinned memory as a tensor on the device.
template <class Launch>
void with_mapped(const Tensor& pinned, at::Device device, Launch launch) {
  launch(at::for_blob(pinned.mutable_data_ptr(), pinned.sizes())
             .options(at::dtype(pinned.dtype()).device(device))
             .target_device(device)
             .make_tensor());
  // The allocator must not give the memory to anything else before the kernel has run.
  at::getHostAllocator(device.type())
      ->record_event(pinned.mutable_data_ptr(), pinned.storage().data_ptr().get_context(),
                     current_stream(device));
}

void copy_by_kernel(Tensor to, const Tensor& from) {
  at::add_out(to, from, at::zeros({}, at::dtype(from.dtype())));
}

}  // namespace

void upload(const Tensor& to, const void* from, const Tensor& patch, int64_t at) {
  if (to.numel() == 0) return;
  const Tensor host = to.is_cpu() ? to : pinned_like(to);
  std::memcpy(host.mutable_data_ptr(), from, to.nbytes());
  if (to.is_cpu()) {
    if (patch.defined()) to.narrow(0, at, patch.numel()).copy_(patch);
    return;
  }
  with_mapped(host, to.device(), [&](const Tensor& mapped) {
    if (!patch.defined()) return copy_by_kernel(to, mapped);
    Tensor out = to;
    at::cat_out(out, {mapped.slice(0, 0, at), patch, mapped.slice(0, at + patch.numel())});
  });
}

Tensor download(const Tensor& from) {
  if (from.is_cpu()) return from.contiguous();
  Tensor host = pinned_like(from);
  if (from.numel() > 0)
    with_mapped(host, from.device(), [&](const Tensor& mapped) { copy_by_kernel(mapped, from); });
  return host;
}

std::pair<Tensor, Tensor> download(const Tensor& first, const Tensor& second) {
  if (first.is_cpu()) return {first, second};
  const Tensor narrowed = first.view(second.scalar_type());
  const Tensor host =
      at::empty({narrowed.numel() + second.numel()}, at::dtype(second.dtype()).pinned_memory(true));
  with_mapped(host, first.device(), [&](Tensor mapped) {
    at::cat_out(mapped, {narrowed, second});
  });
  return {host.slice(0, 0, narrowed.numel()).view(first.scalar_type()),
          host.slice(0, narrowed.numel())};
}

int64_t free_memory([[maybe_unused]] at::Device device) {
#if OPKILN_WITH_CUDA
  if (device.is_cuda()) {
    size_t unused = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&unused, &total));
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
    return static_cast<int64_t>(unused) + stats.reserved_bytes[0].current -
           stats.allocated_bytes[0].current - stats.inactive_split_bytes[0].current;
  }
#endif
  // What the system calls free leaves out its cache of files, so this is a share of the whole.
  return sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);
}

#if OPKILN_WITH_CUDA

std::shared_ptr<void> tolerate_captures(at::Device device) {
  if (!device.is_cuda()) return nullptr;
  return std::make_shared<c10::cuda::CUDAStreamCaptureModeGuard>(cudaStreamCaptureModeRelaxed);
}

// torch keeps a cuBLAS workspace for each stream, which lies in the memory of the first capture on
// it. So a stream and its memory stay together for good, and pass from one recorder to the next.
struct GraphRecorder::Pool {
  c10::cuda::CUDAStream stream;
  c10::MempoolId_t memory;
};

namespace {

struct SparePools {
  std::mutex mutex;
  std::vector<std::unique_ptr<GraphRecorder::Pool>> pools;
};

SparePools& spare_pools() {
  static auto* spare = new SparePools;  // An engine may outlive this file's statics.
  return *spare;
}

// Later versions of torch's allocator must be told of a capture, apart from its pool.
void mark_capture(auto* allocator, c10::DeviceIndex device, bool begins) {
  if constexpr (requires { allocator->markCaptureBegin(device); })
    begins ? allocator->markCaptureBegin(device) : allocator->markCaptureEnd(device);
}

}  // namespace

GraphRecorder::GraphRecorder(at::Device device) {
  const std::lock_guard lock(spare_pools().mutex);
  auto& pools = spare_pools().pools;
  const auto found = std::find_if(pools.rbegin(), pools.rend(), [&](const auto& pool) {
    return pool->stream.device() == device;
  });
  if (found != pools.rend()) {
    pool_ = std::move(*found);
    pools.erase(std::next(found).base());
    return;
  }
  // torch's own streams are shared, and another thread's launches would enter the capture.
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  pool_ = std::make_unique<Pool>(Pool{c10::cuda::getStreamFromExternal(stream, device.index()),
                                      at::cuda::graph_pool_handle()});
}

GraphRecorder::~GraphRecorder() {
  const std::lock_guard lock(spare_pools().mutex);
  spare_pools().pools.push_back(std::move(pool_));
}

GraphRecorder::Replay GraphRecorder::capture(const std::function<void()>& launches) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  const c10::cuda::CUDAStreamGuard guard(pool_->stream);
  cudaStream_t stream = pool_->stream.stream();
  const c10::DeviceIndex device = pool_->stream.device_index();
  allocator::beginAllocateToPool(device, pool_->memory,
                                 [stream](cudaStream_t user) { return user == stream; });
  mark_capture(allocator::get(), device, /*begins=*/true);
  cudaGraph_t graph = nullptr;
  const auto cleanup = c10::make_scope_exit([&] {
    mark_capture(allocator::get(), device, /*begins=*/false);
    allocator::endAllocateToPool(device, pool_->memory);
    if (graph != nullptr) cudaGraphDestroy(graph);
    cudaGetLastError();
  });

  if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) != cudaSuccess) return {};
  bool is_whole = true;
  try {
    launches();
  } catch (const std::exception&) {
    is_whole = false;  // The caller has made the same launches outside a capture.
  }
  cudaGraphExec_t made = nullptr;
  if (cudaStreamEndCapture(stream, &graph) != cudaSuccess || !is_whole ||
      cudaGraphInstantiate(&made, graph, 0) != cudaSuccess)
    return {};
  return [executable = std::shared_ptr<CUgraphExec_st>(made, cudaGraphExecDestroy)] {
    C10_CUDA_CHECK(cudaGraphLaunch(executable.get(), c10::cuda::getCurrentCUDAStream().stream()));
  };
}

#else

std::shared_ptr<void> tolerate_captures(at::Device /*device*/) { return nullptr; }

struct GraphRecorder::Pool {};
GraphRecorder::GraphRecorder(at::Device /*device*/) {}
GraphRecorder::~GraphRecorder() = default;
GraphRecorder::Replay GraphRecorder::capture(const std::function<void()>& /*launches*/) {
  return {};
}

#endif

}  // namespace opkiln::runtime
