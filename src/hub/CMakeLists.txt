find_package(nlohmann_json REQUIRED GLOBAL)
quern_room(hub USES gguf text PUBLIC nlohmann_json::nlohmann_json)
