#include "cli/job.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/machine.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "cli/signals.h"
#include "cluster/mpi_link.h"
#include "cluster/open_mpi.h"
#include "engine/devices.h"
#include "engine/ranks.h"

namespace quern::cli {
namespace {

/// As mpirun itself would: a server then fails its open requests first.
void end_process(const std::string& cause) {
  note(cause);
  kill(getpid(), SIGTERM);
}

}  // namespace

void run_as_rank(Command& command) {
  ModelArgument* model = command.model();
  const auto place = model != nullptr ? cluster::launched_place() : std::nullopt;
  if (!place) return command.run();

  model->check();
  LoadOptions& load = model->load;
  const int sharing = cluster::undo_default_binding() ? place->local_ranks : 1;
  if (load.threads == 0) load.threads = std::max(machine().usable_cores / sharing, 1);
  share_devices(place->local_rank, place->local_ranks);
  const std::unique_ptr<cluster::Link> link = cluster::join_job(*place, {stop_requested, end_process});
  if (place->rank == 0) {
    load.link = link.get();
    command.run();
  } else {
    follow_rank_0(*link, [&] { return model->open().gguf; }, load);
  }
  link->close();
}

}  // namespace quern::cli
