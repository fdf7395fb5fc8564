set(cpu_sources
  attention/cpu/run.cpp
  attention/plan.cpp
  cpu/parallel.cpp
  cpu/tier.cpp
  elementwise/cpu.cpp
  gguf/cpu/run.cpp
  gguf/plan/gemv.cpp
  gguf/formats/layout.cpp
  gguf/plan/gemm.cpp
  matmul/plan.cpp
  norm/cpu.cpp
  optim/cpu.cpp
  pooling/cpu.cpp
  rope/cpu.cpp
  sampling/cpu.cpp
  softmax/cpu.cpp
  sweep/plan.cpp)
# Compiled once for each instruction set: see cpu/tier.h.
set(tier_sources
  attention/cpu/cpu_tier.cpp
  elementwise/cpu_tier.cpp
  gguf/cpu/cpu_tier.cpp
  norm/batch_cpu_tier.cpp
  norm/rms_cpu_tier.cpp
  optim/cpu_tier.cpp
  pooling/cpu_tier.cpp
  softmax/cpu_tier.cpp)
set(cuda_sources
  kv_cache/write.cu
  attention/cuda/run.cpp
  attention/cuda/decode/split_kv.cu
  attention/cuda/finish.cu
  attention/cuda/prefill/mma.cu
  attention/cuda/prefill/prepare.cu
  cuda/gpu.cpp
  cuda/tensor_map.cpp
  elementwise/map.cu
  gguf/cuda/run.cpp
  gguf/cuda/dequantize.cu
  gguf/cuda/dequantize_split.cu
  gguf/cuda/gemv/gemv.cu
  gguf/cuda/gemv/dual.cu
  gguf/cuda/gemm/split_k_reduce.cu
  gguf/cuda/gemm/mma.cu
  matmul/cuda.cpp
  matmul/plain.cu
  matmul/split_k_reduce.cu
  matmul/tiled.cu
  norm/batch_norm.cu
  norm/rms_norm.cu
  optim/adam.cu
  pooling/max_pool.cu
  rope/rope.cu
  sampling/block.cu
  sampling/cuda.cpp
  softmax/softmax.cu)
# Compiled for sm_90a alone.
set(hopper_sources
  attention/cuda/decode/cluster.cu
  attention/cuda/prefill/wgmma_sm90.cu
  gguf/cuda/gemm/wgmma_sm90.cu
  matmul/packing_sm90.cu
  matmul/panels_sm90.cu
  sampling/cluster.cu)

add_library(opkiln_kernels STATIC ${cpu_sources})
target_link_libraries(opkiln_kernels PRIVATE opkiln_settings opkiln::torch)
# Without this at::parallel_for runs on one thread.
target_compile_options(opkiln_kernels PRIVATE -fopenmp)
target_link_options(opkiln_kernels INTERFACE -fopenmp)

# Builds some sources with settings of their own, into the same archive.
function(add_kernel_group name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE opkiln_settings)
  target_sources(opkiln_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_tier tier capability)
  add_kernel_group(opkiln_cpu_${capability} ${tier_sources})
  target_link_libraries(opkiln_cpu_${capability} PRIVATE opkiln::torch)
  target_compile_definitions(opkiln_cpu_${capability} PRIVATE
    OPKILN_TIER=${tier} CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(opkiln_cpu_${capability} PRIVATE ${ARGN})
endfunction()

add_tier(kBaseline DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_tier(kAvx2 AVX2 -mavx2 -mfma -mf16c)
  # GCC's own AVX-512 headers set off the two warnings.
  add_tier(kAvx512 AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
endif()

if(OPKILN_WITH_CUDA)
  # nvcc never sees torch: its headers would take most of each file's time.
  add_kernel_group(opkiln_cuda ${cuda_sources})
  target_link_libraries(opkiln_cuda PRIVATE CUDA::toolkit)
  set_target_properties(opkiln_cuda PROPERTIES CUDA_ARCHITECTURES "${OPKILN_PORTABLE_CODE}")
  target_link_libraries(opkiln_kernels PRIVATE CUDA::cudart_static)
endif()
if(OPKILN_WITH_HOPPER)
  add_kernel_group(opkiln_hopper ${hopper_sources})
  set_target_properties(opkiln_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
endif()
