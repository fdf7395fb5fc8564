find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(opkiln_tests
  api_test.cpp
  attention_test.cpp
  elementwise_test.cpp
  gguf_test.cpp
  math_test.cpp
  matmul_test.cpp
  optimizers_test.cpp
  sampling_test.cpp
  sweep_test.cpp)
# The library exports no kernel, so tests of kernels link their archive.
target_link_libraries(opkiln_tests PRIVATE opkiln opkiln_kernels opkiln_settings GTest::gtest_main)
target_precompile_headers(opkiln_tests PRIVATE <ATen/ATen.h> <gtest/gtest.h>)
# Their time goes into compiling, not running.
target_compile_options(opkiln_tests PRIVATE -O1)
if(OPKILN_WITH_CUDA)
  target_link_libraries(opkiln_tests PRIVATE
    -Wl,--push-state,--no-as-needed ${OPKILN_TORCH_ROOT}/lib/libtorch_cuda.so -Wl,--pop-state)
endif()
if(OPKILN_WITH_WGMMA)
  add_library(opkiln_ptx_tests OBJECT ptx_test_sm90.cu)
  set_target_properties(opkiln_ptx_tests PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(opkiln_ptx_tests PRIVATE opkiln_settings opkiln::cudart GTest::gtest)
  target_link_libraries(opkiln_tests PRIVATE opkiln_ptx_tests)
endif()
add_test(NAME opkiln_tests COMMAND opkiln_tests)
