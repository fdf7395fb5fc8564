# Decides whether the CUDA kernels are built, and for which cards.
#
# Out: OPKILN_WITH_CUDA, OPKILN_WITH_CLUSTERS, OPKILN_WITH_WGMMA; OPKILN_ARCHITECTURES;
#      OPKILN_PORTABLE_CODE and OPKILN_CLUSTER_CODE, which are values of CUDA_ARCHITECTURES;
#      the target opkiln::cudart.

set(OPKILN_WITH_CUDA OFF)
set(OPKILN_WITH_CLUSTERS OFF)
set(OPKILN_WITH_WGMMA OFF)
set(OPKILN_ARCHITECTURES "")

# Whoever has a GPU, or asks for CUDA, gets its kernels or this.
function(refuse_cuda)
  message(FATAL_ERROR "opkiln: " ${ARGV} "\nTo build for the CPU alone, pass -DOPKILN_CUDA=OFF to "
    "CMake or ./dev build, or -C cmake.define.OPKILN_CUDA=OFF to pip.")
endfunction()

if(NOT OPKILN_CUDA)
  message(NOTICE "opkiln: building for the CPU only, because OPKILN_CUDA is OFF")
  return()
endif()

set(OPKILN_ARCHITECTURES ${OPKILN_CUDA_ARCHITECTURES})
if(OPKILN_ARCHITECTURES STREQUAL "release")
  set(OPKILN_ARCHITECTURES 80 86 89 90a 100 120)
elseif(NOT OPKILN_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE answer ERROR_QUIET)
  string(REGEX MATCHALL "(^|\n)[0-9]+\\.[0-9]" cards "${answer}")
  string(REGEX REPLACE "[.\n]" "" cards "${cards}")
  set(OPKILN_ARCHITECTURES ${cards})
  list(FILTER OPKILN_ARCHITECTURES EXCLUDE REGEX "^[1-7].$")
  file(GLOB device_files /dev/nvidia[0-9]*)
  if(OPKILN_ARCHITECTURES)
  elseif(NOT OPKILN_CUDA STREQUAL "AUTO")
    set(OPKILN_ARCHITECTURES 80 90a)
  elseif(cards)
    refuse_cuda("the kernels need a GPU of sm_80 or later, but this machine has sm_${cards}.")
  elseif(device_files)
    refuse_cuda("this machine has a GPU, but nvidia-smi does not list it. Mend the driver, or name "
      "the card in OPKILN_CUDA_ARCHITECTURES, such as 89.")
  else()
    message(NOTICE "opkiln: building for the CPU only, because this machine has no GPU. "
      "OPKILN_CUDA_ARCHITECTURES builds for another machine's.")
    return()
  endif()
endif()
foreach(architecture IN LISTS OPKILN_ARCHITECTURES)
  if(NOT architecture MATCHES "^([89][0-9]|1[0-9][0-9])a?$")
    message(FATAL_ERROR "opkiln: OPKILN_CUDA_ARCHITECTURES must be release, or a list such as "
      "80;86;90a that starts at 80, but has \"${architecture}\"")
  endif()
endforeach()
list(TRANSFORM OPKILN_ARCHITECTURES REPLACE "^90$" "90a")
list(REMOVE_DUPLICATES OPKILN_ARCHITECTURES)
list(SORT OPKILN_ARCHITECTURES COMPARE NATURAL)

# Machine code for each card, and PTX of the newest for later ones.
list(TRANSFORM OPKILN_ARCHITECTURES REPLACE "a$" "" OUTPUT_VARIABLE OPKILN_PORTABLE_CODE)
list(POP_BACK OPKILN_PORTABLE_CODE newest)
list(TRANSFORM OPKILN_PORTABLE_CODE APPEND "-real")
list(APPEND OPKILN_PORTABLE_CODE ${newest})
set(OPKILN_CLUSTER_CODE ${OPKILN_PORTABLE_CODE})
list(FILTER OPKILN_CLUSTER_CODE EXCLUDE REGEX "^8")

set(OPKILN_WITH_CUDA ON)
if(OPKILN_CLUSTER_CODE)
  set(OPKILN_WITH_CLUSTERS ON)
endif()
if("90a" IN_LIST OPKILN_ARCHITECTURES)
  set(OPKILN_WITH_WGMMA ON)
endif()

set(CMAKE_CUDA_ARCHITECTURES ${newest})
include(${CMAKE_CURRENT_LIST_DIR}/Toolkit.cmake)
list(JOIN OPKILN_ARCHITECTURES ", sm_" names)
message(NOTICE "opkiln: building with CUDA ${CMAKE_CUDA_COMPILER_VERSION} (${CMAKE_CUDA_COMPILER}) "
  "for sm_${names}")
