find_package(nlohmann_json REQUIRED)
quern_test(cli USES engine LIBRARIES nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE QUERN_PROGRAM="$<TARGET_FILE:quern>")
add_dependencies(cli_test quern)
