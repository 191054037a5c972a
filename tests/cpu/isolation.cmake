# Fails if a tier's objects define a function outside the tier's namespace, or run code at start-up.
# The linker could hand such a function to a processor that lacks its instructions.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH ${TIER} length)
if(NOT symbols MATCHES "3cpu${length}${TIER}9kProducts")
  message(FATAL_ERROR "These are not the objects of the tier ${TIER}")
endif()
string(REGEX MATCHALL " [TW] [^\n]*|_GLOBAL__sub_I[^\n]*" shared "${symbols}")
list(FILTER shared EXCLUDE REGEX "3cpu${length}${TIER}|__clang_call_terminate")
if(shared)
  message(FATAL_ERROR "The tier ${TIER} shares code with the others: ${shared}")
endif()
