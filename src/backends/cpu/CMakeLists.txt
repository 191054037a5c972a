quern_room(cpu USES plan EXCLUDE kernels/)
target_compile_options(quern_cpu PRIVATE -O3)

# Compiles every kernel once more, into the namespace quern::cpu::NAME, with the given flags.
function(quern_cpu_tier name)
  file(GLOB sources CONFIGURE_DEPENDS kernels/*.cpp)
  add_library(quern_cpu_${name} OBJECT ${sources})
  target_link_libraries(quern_cpu_${name} PRIVATE quern_plan)
  target_compile_definitions(quern_cpu_${name} PRIVATE QUERN_TIER=${name})
  target_compile_options(quern_cpu_${name} PRIVATE -fno-math-errno ${ARGN})
  if(NOT QUERN_SANITIZE)
    # Clang's `flatten` goes one call deep, and a tile that is not inlined is ten times slower.
    target_compile_options(quern_cpu_${name} PRIVATE -O3
      "$<$<CXX_COMPILER_ID:Clang,AppleClang>:SHELL:-mllvm -inline-threshold=10000>")
  endif()
  target_sources(quern_cpu PRIVATE $<TARGET_OBJECTS:quern_cpu_${name}>)
  set_property(GLOBAL APPEND PROPERTY QUERN_CPU_TIERS ${name})
endfunction()

quern_cpu_tier(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  quern_cpu_tier(avx2 -mavx2 -mfma -mf16c)
  quern_cpu_tier(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()
