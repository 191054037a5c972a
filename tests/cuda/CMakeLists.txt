if(QUERN_HAS_CUDA)
  quern_test(cuda USES cuda conformance engine)
endif()
