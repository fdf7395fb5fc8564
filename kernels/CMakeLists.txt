set(cpu_sources
  attention/cpu/run.cpp
  attention/plan.cpp
  cpu/parallel.cpp
  cpu/tier.cpp
  cross_entropy/cpu.cpp
  elementwise/cpu.cpp
  gguf/cpu/run.cpp
  gguf/formats/layout.cpp
  gguf/plan/experts.cpp
  gguf/plan/gemm.cpp
  gguf/plan/gemv.cpp
  gguf/plan/one_row.cpp
  gguf/plan/route.cpp
  gguf/plan/transposed.cpp
  kv_cache/cpu.cpp
  linear_attention/cpu/run.cpp
  matmul/plan.cpp
  moe/cpu.cpp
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
  cross_entropy/cpu_tier.cpp
  elementwise/cpu_tier.cpp
  gguf/cpu/cpu_tier.cpp
  linear_attention/cpu/cpu_tier.cpp
  norm/batch_cpu_tier.cpp
  norm/rms_cpu_tier.cpp
  optim/cpu_tier.cpp
  pooling/cpu_tier.cpp
  softmax/cpu_tier.cpp)
set(cuda_sources
  attention/cuda/run.cpp
  attention/cuda/decode/one_query/kernel.cu
  attention/cuda/decode/split_kv.cu
  attention/cuda/finish.cu
  attention/cuda/prefill/mma.cu
  attention/cuda/prefill/prepare.cu
  cross_entropy/loss.cu
  cuda/gpu.cu
  cuda/tensor_map.cpp
  elementwise/map.cu
  gguf/cuda/run.cpp
  gguf/cuda/dequantize.cu
  gguf/cuda/dequantize_split.cu
  gguf/cuda/experts/plain.cu
  gguf/cuda/gemm/split_k_reduce.cu
  gguf/cuda/transposed/mma.cu
  kv_cache/write.cu
  linear_attention/cuda/run.cpp
  linear_attention/cuda/chunked.cu
  linear_attention/cuda/conv.cu
  linear_attention/cuda/fill.cu
  linear_attention/cuda/gated_norm.cu
  linear_attention/cuda/prepare.cu
  linear_attention/cuda/step.cu
  lora/lora.cu
  matmul/cuda.cpp
  matmul/plain.cu
  matmul/split_k_reduce.cu
  matmul/tiled.cu
  moe/cuda/group.cu
  moe/cuda/permute.cu
  moe/cuda/route.cu
  moe/cuda/router.cu
  norm/batch_norm.cu
  norm/rms_norm.cu
  optim/adam.cu
  pooling/max_pool.cu
  rope/rope.cu
  sampling/cuda.cpp
  softmax/softmax.cu)
# Compiled for sm_90 and later.
set(cluster_sources
  attention/cuda/decode/cluster.cu
  sampling/conclude.cu)
# Compiled for sm_90a alone.
set(wgmma_sources
  attention/cuda/prefill/wgmma_sm90.cu
  gguf/cuda/transposed/wgmma_sm90.cu
  matmul/packing_sm90.cu
  matmul/panels_sm90.cu)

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

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # ATen's vectors are plain loops here, and -O3 takes minutes to unroll them all.
  add_tier(kBaseline DEFAULT $<$<CONFIG:Release>:-O2>)
  add_tier(kAvx2 AVX2 -mavx2 -mfma -mf16c)
  # GCC's own AVX-512 headers set off the two warnings.
  add_tier(kAvx512 AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
else()
  add_tier(kBaseline DEFAULT)
endif()

if(NOT OPKILN_WITH_CUDA)
  return()
endif()

# Appends to `sources` a copy of `template` for each further argument, which stands in for
# @INSTANCE@. Cores then share the work, and no one file takes long.
function(instantiate sources template)
  string(REGEX REPLACE "\\.cu\\.in$" "" stem ${template})
  foreach(INSTANCE IN LISTS ARGN)
    configure_file(${template} ${stem}_${INSTANCE}.cu @ONLY)
    list(APPEND ${sources} ${CMAKE_CURRENT_BINARY_DIR}/${stem}_${INSTANCE}.cu)
  endforeach()
  return(PROPAGATE ${sources})
endfunction()

set(formats ${OPKILN_GGUF_FORMATS})
if(NOT formats)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS gguf/formats/formats.h)
  file(READ gguf/formats/formats.h header)
  string(REGEX MATCH "using Formats = FormatList<([^>]*)>" header "${header}")
  string(REGEX MATCHALL "[A-Z0-9_]+" formats "${CMAKE_MATCH_1}")
endif()
list(JOIN formats ", " names)
configure_file(gguf/cuda/built_formats.h.in gguf/cuda/built_formats.h @ONLY)
instantiate(cuda_sources gguf/cuda/gemv/multi.cu.in 2 8 16)
instantiate(cuda_sources gguf/cuda/experts/gemv.cu.in Float16 BFloat16)
instantiate(cuda_sources gguf/cuda/one_row/kernel.cu.in Float16 BFloat16)
instantiate(cuda_sources gguf/cuda/format.cu.in ${formats})
instantiate(wgmma_sources gguf/cuda/format_sm90.cu.in ${formats})
instantiate(cuda_sources sampling/block.cu.in Float32 Float16 BFloat16)
instantiate(cluster_sources sampling/cluster.cu.in Float32 Float16 BFloat16)

# nvcc never sees torch: its headers would take most of each file's time.
function(add_cuda_group name architectures)
  add_kernel_group(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE opkiln::cudart)
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/..)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
endfunction()

add_cuda_group(opkiln_cuda "${OPKILN_PORTABLE_CODE}" ${cuda_sources})
if(OPKILN_WITH_CLUSTERS)
  add_cuda_group(opkiln_clusters "${OPKILN_CLUSTER_CODE}" ${cluster_sources})
endif()
if(OPKILN_WITH_WGMMA)
  add_cuda_group(opkiln_wgmma 90a-real ${wgmma_sources})
endif()
target_link_libraries(opkiln_kernels PRIVATE opkiln::cudart)
