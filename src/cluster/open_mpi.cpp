#include "cluster/open_mpi.h"

#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace quern::cluster {
namespace {

#ifdef __APPLE__
constexpr const char* kLibrary = "libmpi.40.dylib";
#else
constexpr const char* kLibrary = "libmpi.so.40";
#endif

// From mpi.h.
constexpr int kAnySource = -1;
constexpr int kThreadSerialized = 2;

constexpr int kTag = 0;

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : otherwise;
}

// Its plug-ins look their symbols up in the process, and it is never closed.
void* open_library() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) {
    fail("mpirun started several ranks, but {}; add Open MPI's folder to LD_LIBRARY_PATH",
         dlerror());
  }
  return library;
}

}  // namespace

std::optional<Link::Place> launched_place() {
  const Link::Place place = {
      number_in("OMPI_COMM_WORLD_RANK", 0), number_in("OMPI_COMM_WORLD_SIZE", 0),
      number_in("OMPI_COMM_WORLD_LOCAL_RANK", 0), number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 1)};
  if (place.ranks > 0 && place.local_ranks > 0) return place;
  // Each rank would load the whole model and answer by itself.
  require(number_in("PMI_SIZE", 1) <= 1, "this mpirun is not Open MPI's, which Quern needs");
  return std::nullopt;
}

bool undo_default_binding() {
#ifdef __linux__
  for (const char* name : {"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_set",
                           "OMPI_MCA_hwloc_base_cpu_list", "OMPI_MCA_orte_rankfile"}) {
    const char* choice = std::getenv(name);
    if (choice != nullptr && std::string_view(choice) != "none") return false;
  }
  // The launcher has those that the job was given.
  cpu_set_t cores;
  if (sched_getaffinity(getppid(), sizeof cores, &cores) == 0) {
    sched_setaffinity(0, sizeof cores, &cores);
  }
#endif
  return true;
}

template <typename T>
T OpenMpi::symbol(const char* name) const {
  void* found = dlsym(library_, name);
  require(found != nullptr, "{} lacks {}; Quern needs Open MPI", kLibrary, name);
  return reinterpret_cast<T>(found);
}

OpenMpi::OpenMpi()
    : library_(open_library()),
      world_(symbol<void*>("ompi_mpi_comm_world")),
      byte_(symbol<void*>("ompi_mpi_byte")),
      send_(symbol<decltype(send_)>("MPI_Isend")),
      receive_(symbol<decltype(receive_)>("MPI_Irecv")),
      test_(symbol<decltype(test_)>("MPI_Test")) {
  int granted = 0;
  symbol<int (*)(int*, char***, int, int*)>("MPI_Init_thread")(nullptr, nullptr, kThreadSerialized,
                                                               &granted);
  require(granted >= kThreadSerialized, "this Open MPI was built without support for threads");
}

OpenMpi::Request OpenMpi::send(const std::byte* bytes, int count, int rank) const {
  Request request = nullptr;
  send_(bytes, count, byte_, rank, kTag, world_, &request);
  return request;
}

OpenMpi::Request OpenMpi::receive(std::byte* bytes, int most) const {
  Request request = nullptr;
  receive_(bytes, most, byte_, kAnySource, kTag, world_, &request);
  return request;
}

bool OpenMpi::is_done(Request& request) const {
  int done = request == nullptr ? 1 : 0;
  if (done == 0) test_(&request, &done, nullptr);
  if (done != 0) request = nullptr;
  return done != 0;
}

void OpenMpi::finish(Request& receiving) const {
  if (receiving != nullptr) {
    symbol<int (*)(Request*)>("MPI_Cancel")(&receiving);
    symbol<int (*)(Request*, void*)>("MPI_Wait")(&receiving, nullptr);
  }
  symbol<int (*)()>("MPI_Finalize")();
}

}  // namespace quern::cluster
