#include "kernels/cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include "kernels/cuda/status.h"

namespace opkiln::kernels::cuda {
namespace {

constexpr const char* kAction = "describing a tensor to TMA";

// Asked of the runtime, so that the library loads where there is no driver.
auto find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        kAction);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap swizzled_tensor_map(const void* data, std::initializer_list<Axis> axes) {
  static const auto encode = find_encoder();
  // The driver needs a current context, which a thread lacks until its first real runtime call.
  check(cudaSetDevice(current_device()), kAction);

  constexpr int kMaxRank = 5;
  cuuint64_t sizes[kMaxRank];
  cuuint64_t strides[kMaxRank];
  cuuint32_t box[kMaxRank];
  const cuuint32_t steps[kMaxRank] = {1, 1, 1, 1, 1};
  int rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride_bytes;
    box[rank++] = axis.box;
  }
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
             strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) check(cudaErrorInvalidValue, kAction);
  return map;
}

}  // namespace opkiln::kernels::cuda
