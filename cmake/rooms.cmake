# quern_room(NAME [USES rooms...] [PUBLIC libraries...] [PRIVATE libraries...] [EXCLUDE paths...])
#
# Makes the library quern_NAME from the C++ sources in the calling folder and below it.
function(quern_room name)
  cmake_parse_arguments(PARSE_ARGV 1 room "" "" "USES;PUBLIC;PRIVATE;EXCLUDE")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  foreach(pattern IN LISTS room_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "^${pattern}")
  endforeach()
  list(TRANSFORM room_USES PREPEND quern_)
  add_library(quern_${name} STATIC ${sources})
  target_include_directories(quern_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(quern_${name} PUBLIC ${room_USES} ${room_PUBLIC} PRIVATE ${room_PRIVATE})
endfunction()
