# Enables CUDA where nvcc is found and can build our code. QUERN_HAS_CUDA tells whether it did.
option(QUERN_CUDA "Build the CUDA back end if the toolkit is found" ON)
set(QUERN_CUDA_TARGETS "80;90a;100;120" CACHE STRING
    "GPUs to compile for, oldest first; later ones compile the last at load")

# The sanitizers see nothing on a GPU, and nvcc does not take their compiler.
if(NOT QUERN_CUDA OR QUERN_SANITIZE)
  return()
endif()

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()

if(NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER OR CUDAToolkit_VERSION VERSION_LESS 12.8)
  set(severity WARNING)
  if(QUERN_WERROR)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "The CUDA back end is left out: it needs nvcc 12.8 or later, with a C++ "
          "compiler that nvcc accepts, and this is ${CUDAToolkit_VERSION}")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(CCACHE)
  # Otherwise ccache goes by the source as preprocessed for one GPU, and misses edits for the others.
  set(CMAKE_CUDA_COMPILER_LAUNCHER env CCACHE_DEPEND=1 ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
enable_language(CUDA)
# CMake knows this flag only from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(QUERN_HAS_CUDA ON)
