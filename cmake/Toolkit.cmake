# Finds an nvcc that goes with torch, in a CUDA toolkit or in NVIDIA's wheels, and enables CUDA.
# FindCUDAToolkit takes the first toolkit whatever its version, and does not know the wheels' layout.

if(NOT OPKILN_TORCH_HAS_CUDA)
  refuse_cuda("the GPU kernels need a CUDA build of torch, but ${OPKILN_TORCH_ROOT} is a CPU build. "
    "Install one as https://pytorch.org/get-started shows.")
endif()
# Streams and contexts pass between torch's CUDA runtime and ours, and the driver that serves torch
# must serve us. Both hold within a major version.
file(STRINGS ${OPKILN_TORCH_ROOT}/lib/libc10_cuda.so runtime REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+$" cuda_major "${runtime}")

function(goes_with_torch result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" text "${text}")
  if(NOT CMAKE_MATCH_2 STREQUAL cuda_major OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${result} FALSE PARENT_SCOPE)
    set_property(GLOBAL APPEND PROPERTY OPKILN_OTHER_TOOLKITS "\n  ${nvcc} is CUDA ${CMAKE_MATCH_1}")
  endif()
endfunction()

set(given ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
if(given)
  list(GET given 0 given)
  find_program(nvcc ${given} VALIDATOR goes_with_torch NO_CACHE)
else()
  file(GLOB installed /usr/local/cuda-${cuda_major}*)
  list(SORT installed COMPARE NATURAL ORDER DESCENDING)
  find_program(nvcc nvcc VALIDATOR goes_with_torch NO_CACHE PATH_SUFFIXES bin
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda ${installed} ${OPKILN_TORCH_ROOT}/../nvidia/cu${cuda_major})
endif()
if(NOT nvcc)
  get_property(others GLOBAL PROPERTY OPKILN_OTHER_TOOLKITS)
  list(REMOVE_DUPLICATES others)
  if(cuda_major LESS 13)  # NVIDIA's wheels for CUDA 12 have no nvcc.
    set(remedy "Install the CUDA toolkit 12.8 or 12.9, or a torch that is built for CUDA 13.")
  else()
    set(remedy "Install NVIDIA's compiler with: pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]==${cuda_major}.*'")
  endif()
  refuse_cuda("this torch is built for CUDA ${cuda_major}, and no nvcc of that major version, 12.8 or "
    "later, was found." ${others} "\n${remedy} CUDA_HOME may name a toolkit that is elsewhere.")
endif()

set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_STANDARD 20)
# In the wheels the libraries are in lib/, where nvcc does not look.
cmake_path(GET nvcc PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
set(ENV{LIBRARY_PATH} "${toolkit}/lib:$ENV{LIBRARY_PATH}")
enable_language(CUDA)

find_library(cudart cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} ${toolkit}/lib
  NO_CACHE REQUIRED)
add_library(opkiln::cudart INTERFACE IMPORTED)
target_include_directories(opkiln::cudart INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(opkiln::cudart INTERFACE ${cudart} ${CMAKE_DL_LIBS} rt pthread)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
