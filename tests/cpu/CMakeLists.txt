quern_test(cpu USES cpu)

# Sanitizers inline less, and add symbols of their own.
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  get_property(tiers GLOBAL PROPERTY QUERN_CPU_TIERS)
  foreach(tier IN LISTS tiers)
    add_test(NAME cpu.Isolation.${tier}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DTIER=${tier}
                     "-DOBJECTS=$<TARGET_OBJECTS:quern_cpu_${tier}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/isolation.cmake)
  endforeach()
endif()
