cmake_minimum_required(VERSION 3.25.2)  # the first that knows nvcc's C++20
project(opkiln VERSION 0.1.0 LANGUAGES CXX)

set(OPKILN_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(OPKILN_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;86;90a, or release. Empty: this machine's cards")
set(OPKILN_GGUF_FORMATS "" CACHE STRING "For a quick development build, the formats that get CUDA products, such as Q4_K;Q6_K")
option(OPKILN_DEVELOPER "Build the C++ tests and benchmark" OFF)
option(OPKILN_SANITIZE "Check host code with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/ImportTorch.cmake)
if(NOT TARGET opkiln::torch)
  message(FATAL_ERROR "opkiln: ${OPKILN_TORCH_PROBLEM}")
endif()
include(cmake/Cuda.cmake)

# What every file of the project is compiled with.
add_library(opkiln_settings INTERFACE)
target_include_directories(opkiln_settings INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(opkiln_settings INTERFACE
  OPKILN_WITH_CUDA=$<BOOL:${OPKILN_WITH_CUDA}>
  OPKILN_WITH_CLUSTERS=$<BOOL:${OPKILN_WITH_CLUSTERS}>
  OPKILN_WITH_WGMMA=$<BOOL:${OPKILN_WITH_WGMMA}>)
# Contraction is off so that a CPU formula rounds the same wherever it is inlined.
target_compile_options(opkiln_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size;-Xfatbin=-compress-all>")
if(OPKILN_SANITIZE)
  # vptr would need type information that torch does not export.
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(opkiln_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  target_link_options(opkiln_settings INTERFACE ${sanitizers})
endif()

add_subdirectory(kernels)

add_library(opkiln_ops OBJECT
  ops/checks.cpp
  ops/layout.cpp
  ops/mutation.cpp
  ops/attention.cpp
  ops/kv_cache.cpp
  ops/elementwise.cpp
  ops/gguf/dequantize.cpp
  ops/gguf/cross_entropy.cpp
  ops/gguf/dense.cpp
  ops/gguf/linear.cpp
  ops/gguf/gemm.cpp
  ops/gguf/weight.cpp
  ops/linear_attention.cpp
  ops/lora.cpp
  ops/matmul.cpp
  ops/moe/cpu.cpp
  $<$<BOOL:${OPKILN_WITH_CUDA}>:ops/moe/cuda.cpp>
  ops/moe/layer.cpp
  ops/moe/moe.cpp
  ops/batch_norm.cpp
  ops/optim.cpp
  ops/pooling.cpp
  ops/rms_norm.cpp
  ops/rope.cpp
  ops/sampling.cpp
  ops/softmax.cpp)
target_link_libraries(opkiln_ops PRIVATE opkiln_settings opkiln::torch $<TARGET_NAME_IF_EXISTS:opkiln::cudart>)
target_precompile_headers(opkiln_ops PRIVATE <ATen/core/Tensor.h>)

add_subdirectory(runtime)

add_library(opkiln SHARED
  registration/library.cpp
  registration/in_place.cpp
  registration/attention.cpp
  registration/cross_entropy.cpp
  registration/elementwise.cpp
  registration/gguf.cpp
  registration/linear_attention.cpp
  registration/lora.cpp
  registration/lora_training.cpp
  registration/matmul.cpp
  registration/moe.cpp
  registration/norm.cpp
  registration/optim.cpp
  registration/pooling.cpp
  registration/rope.cpp
  registration/sampling.cpp
  registration/softmax.cpp)
target_include_directories(opkiln PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/registration/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(opkiln PRIVATE opkiln_settings opkiln_ops opkiln_kernels
  opkiln_reader opkiln_runtime opkiln_bindings ${CMAKE_DL_LIBS} PUBLIC opkiln::torch)
target_link_options(opkiln PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
target_precompile_headers(opkiln PRIVATE
  <ATen/autocast_mode.h> <torch/csrc/autograd/custom_function.h> <torch/library.h>)
if(OPKILN_WITH_CUDA)
  target_link_libraries(opkiln PRIVATE
    ${OPKILN_TORCH_ROOT}/lib/libc10_cuda.so ${OPKILN_TORCH_ROOT}/lib/libtorch_cuda.so opkiln::cudart)
endif()

include(cmake/Install.cmake)

if(OPKILN_DEVELOPER)
  enable_testing()
  add_subdirectory(cpp_tests)
  add_executable(opkiln_engine_bench benchmarks/cpp/engine.cpp)
  target_link_libraries(opkiln_engine_bench PRIVATE opkiln opkiln_settings)
endif()
