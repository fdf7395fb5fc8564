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
  engine_test.cpp
  gguf_test.cpp
  linear_attention_test.cpp
  math_test.cpp
  matmul_test.cpp
  optimizers_test.cpp
  sampling_test.cpp
  sweep_test.cpp)
# The library exports no kernel, so tests of kernels link their archive.
target_link_libraries(opkiln_tests PRIVATE opkiln opkiln_kernels opkiln_settings GTest::gtest_main)
target_precompile_headers(opkiln_tests PRIVATE <ATen/ATen.h> <gtest/gtest.h>)
set_source_files_properties(engine_test.cpp PROPERTIES
  COMPILE_DEFINITIONS OPKILN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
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

get_target_property(reader_sources opkiln_reader SOURCES)
list(TRANSFORM reader_sources PREPEND ${PROJECT_SOURCE_DIR}/runtime/)
add_executable(opkiln_gguf_fuzz gguf_fuzz.cpp ${reader_sources})
target_include_directories(opkiln_gguf_fuzz PRIVATE
  $<TARGET_PROPERTY:opkiln_reader,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(opkiln_gguf_fuzz PRIVATE opkiln_settings)
set(checks -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(opkiln_gguf_fuzz PRIVATE ${checks} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(opkiln_gguf_fuzz PRIVATE ${checks})
add_test(NAME opkiln_gguf_fuzz COMMAND opkiln_gguf_fuzz)
