# The install component `bundle`: bin/quern, and in lib/ what it loads beyond the C and C++ runtimes.
if(APPLE)
  set_target_properties(quern PROPERTIES INSTALL_RPATH @executable_path/../lib)
else()
  set_target_properties(quern PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  # An RPATH, unlike a RUNPATH, also serves the libraries' own libraries.
  target_link_options(quern PRIVATE LINKER:--disable-new-dtags)
endif()

install(TARGETS quern RUNTIME_DEPENDENCY_SET libraries COMPONENT bundle EXCLUDE_FROM_ALL)
install(RUNTIME_DEPENDENCY_SET libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+)\\.so"
  DESTINATION lib COMPONENT bundle EXCLUDE_FROM_ALL)
