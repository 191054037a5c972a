find_package(nlohmann_json REQUIRED GLOBAL)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
quern_room(text USES gguf PUBLIC nlohmann_json::nlohmann_json
           PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)
