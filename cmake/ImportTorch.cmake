# Imports libtorch as the target opkiln::torch, for the build and for the installed package.
# find_package(Torch) would add its own nvcc flags to every target, and needs a CUDA toolkit even
# for a program that has no CUDA code.
#
# In:  OPKILN_TORCH_ROOT, the folder with torch's include/ and lib/. By default, the torch that
#      Python_EXECUTABLE (or else python3) imports.
# Out: OPKILN_TORCH_VERSION (major.minor), OPKILN_TORCH_HAS_CUDA; or OPKILN_TORCH_PROBLEM.

if(NOT OPKILN_TORCH_ROOT)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE OPKILN_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

# conda-forge's Python package has only links to the libraries, and the headers lie beside those.
if(IS_SYMLINK ${OPKILN_TORCH_ROOT}/lib/libtorch_cpu.so AND NOT EXISTS ${OPKILN_TORCH_ROOT}/include/ATen)
  file(REAL_PATH ${OPKILN_TORCH_ROOT}/lib/libtorch_cpu.so _opkiln_library)
  get_filename_component(OPKILN_TORCH_ROOT ${_opkiln_library}/../.. ABSOLUTE)
endif()

set(_opkiln_header ${OPKILN_TORCH_ROOT}/include/torch/headeronly/version.h)
if(NOT EXISTS ${_opkiln_header})
  set(OPKILN_TORCH_PROBLEM
    "torch 2.11 or later was not found. Install it for this Python, or set OPKILN_TORCH_ROOT to the folder that holds its include/ and lib/.")
  return()
endif()
file(READ ${_opkiln_header} _opkiln_text)
string(REGEX MATCH "\"([0-9]+\\.[0-9]+)\\." _opkiln_text "${_opkiln_text}")
set(OPKILN_TORCH_VERSION ${CMAKE_MATCH_1})

set(_opkiln_libraries ${OPKILN_TORCH_ROOT}/lib/libtorch_cpu.so ${OPKILN_TORCH_ROOT}/lib/libc10.so)
# ATen's vectors call SLEEF, which PyPI's torch has built in and conda-forge's has beside it.
if(EXISTS ${OPKILN_TORCH_ROOT}/lib/libsleef.so)
  list(APPEND _opkiln_libraries ${OPKILN_TORCH_ROOT}/lib/libsleef.so)
endif()
set(OPKILN_TORCH_HAS_CUDA OFF)
if(EXISTS ${OPKILN_TORCH_ROOT}/lib/libtorch_cuda.so)
  set(OPKILN_TORCH_HAS_CUDA ON)
endif()

if(NOT TARGET opkiln::torch)
  add_library(opkiln::torch INTERFACE IMPORTED)
  target_include_directories(opkiln::torch INTERFACE
    ${OPKILN_TORCH_ROOT}/include ${OPKILN_TORCH_ROOT}/include/torch/csrc/api/include)
  target_link_libraries(opkiln::torch INTERFACE ${_opkiln_libraries})
  # What torch's own headers need.
  if(OPKILN_TORCH_VERSION VERSION_GREATER 2.11)
    target_compile_features(opkiln::torch INTERFACE cxx_std_20)
  else()
    target_compile_features(opkiln::torch INTERFACE cxx_std_17)
  endif()
endif()
