if(NOT QUERN_HAS_CUDA)
  return()
endif()

quern_room(cuda USES cpu PUBLIC CUDA::cudart_static)
set_source_files_properties(pack.cpp PROPERTIES COMPILE_OPTIONS -O3)

foreach(target IN LISTS QUERN_CUDA_TARGETS)
  list(APPEND codes --generate-code=arch=compute_${target},code=sm_${target})
endforeach()
list(GET QUERN_CUDA_TARGETS -1 newest)
list(APPEND codes --generate-code=arch=compute_${newest},code=compute_${newest})

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
target_sources(quern_cuda PRIVATE ${kernels})
# As on the CPU, only the FMAs that the source spells: two forms of a kernel must round alike.
set(options --expt-relaxed-constexpr --fmad=false ${codes})
target_compile_options(quern_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
