// What the engine needs of a device, beyond the operators.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>
#include <memory>
#include <utility>

namespace opkiln::runtime {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The bytes that torch could still allocate there.
int64_t free_memory(at::Device device);

// These copy without waiting. On a GPU a kernel does it through pinned memory, since a turn of the
// copy engine between two steps would leave the GPU idle for 10 us.
// Each is one launch. A `patch` on the device takes the place of the elements of `to` from `at` on.
void upload(const at::Tensor& to, const void* from, const at::Tensor& patch = {}, int64_t at = 0);
// The result is valid once the current stream has got this far.
at::Tensor download(const at::Tensor& from);
// For two dense vectors. The first one's elements are no smaller.
std::pair<at::Tensor, at::Tensor> download(const at::Tensor& first, const at::Tensor& second);

// While it lives, this thread's CUDA calls neither fail for another thread's capture nor spoil it.
std::shared_ptr<void> tolerate_captures(at::Device device);

// Captures CUDA graphs that share their scratch memory, so only one may run at a time. Unlike
// torch's CUDAGraph, it leaves the random generator and the allocator's cache alone, which other
// threads may be using.
class GraphRecorder {
 public:
  // Launches the graph on the current stream.
  using Replay = std::function<void()>;

  explicit GraphRecorder(at::Device device);
  GraphRecorder(const GraphRecorder&) = delete;
  ~GraphRecorder();

  // Empty if the capture failed, as it does when another thread waits for the whole device.
  Replay capture(const std::function<void()>& launches);

  struct Pool;

 private:
  std::unique_ptr<Pool> pool_;
};

}  // namespace opkiln::runtime
