// What the usual environment variables say.
#pragma once

#include <filesystem>
#include <string>

namespace quern::hub {

/// quern/ under XDG_CACHE_HOME.
std::filesystem::path cache_folder();

struct Access {
  std::string endpoint;  ///< without a final slash
  std::string token;
  std::string ca_file;
  std::string ca_folder;
  long timeout_seconds = 30;
  bool offline = false;
};

Access read_access();

}  // namespace quern::hub
