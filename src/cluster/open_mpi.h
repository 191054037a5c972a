// The few functions of Open MPI that Quern uses. The library is opened only under mpirun, so that
// the program starts without it. Versions 3 to 5 share this interface.
#pragma once

#include <optional>

#include "cluster/link.h"

namespace quern::cluster {

/// Where mpirun has put this process, if it started it.
std::optional<Link::Place> launched_place();

/// By default mpirun gives a rank one core or one socket. Unless the user chose that, this lets it
/// use all of them, and returns true. It must come before any thread is started.
bool undo_default_binding();

/// Threads may take turns with it. Any error ends the job, as is Open MPI's default.
class OpenMpi {
 public:
  using Request = void*;  ///< null for none

  /// Waits for all ranks.
  OpenMpi();

  Request send(const std::byte* bytes, int count, int rank) const;
  Request receive(std::byte* bytes, int most) const;
  bool is_done(Request& request) const;
  /// Gives up an open `receive`, and waits for all ranks.
  void finish(Request& receiving) const;

 private:
  template <typename T>
  T symbol(const char* name) const;

  void* library_;
  void* world_;
  void* byte_;
  int (*send_)(const void*, int, void*, int, int, void*, Request*);
  int (*receive_)(void*, int, void*, int, int, void*, Request*);
  int (*test_)(Request*, int*, void*);
};

}  // namespace quern::cluster
