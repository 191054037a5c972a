find_package(fmt REQUIRED GLOBAL)
find_package(Threads REQUIRED GLOBAL)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET GLOBAL hwloc)
quern_room(base PUBLIC fmt::fmt Threads::Threads PRIVATE PkgConfig::HWLOC)
