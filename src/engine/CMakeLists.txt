quern_room(engine USES models state text cluster cpu reference)
set_source_files_properties(ranks.cpp PROPERTIES
  COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")

# The GPUs' back ends that this build has. Elsewhere than on Apple's systems, Metal is only emulated.
set(gpus cuda opencl)
if(APPLE)
  list(APPEND gpus metal)
endif()
foreach(gpu IN LISTS gpus)
  if(TARGET quern_${gpu})
    string(TOUPPER ${gpu} name)
    target_link_libraries(quern_engine PRIVATE quern_${gpu})
    set_property(SOURCE devices.cpp APPEND PROPERTY COMPILE_DEFINITIONS QUERN_HAS_${name})
  endif()
endforeach()
