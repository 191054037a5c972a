#include "cli/job.h"

#include <unistd.h>

#include <csignal>
#include <thread>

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
void end_rank_0(const std::string& cause) {
  note(cause);
  kill(getpid(), SIGTERM);
}

void end_follower(const std::string& cause) {
  note(cause);
  _exit(1);
}

void follow_leader(cluster::Link& link, const ModelArgument& model) {
  const DeferredStop so_that_it_lingers;
  try {
    follow_rank_0(link, [&] { return model.open().gguf; }, model.load);
  } catch (const Error&) {
    // mpirun kills all ranks as soon as one has obeyed it, and rank 0 has requests to fail.
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    throw;
  }
}

}  // namespace

void run_as_rank(Command& command) {
  ModelArgument* model = command.model();
  const auto place = model != nullptr ? cluster::launched_place() : std::nullopt;
  if (!place) return command.run();

  model->check();
  LoadOptions& load = model->load;
  const int threads = cluster::undo_default_binding()
                          ? keep_share_of_cores(place->local_rank, place->local_ranks)
                          : 0;
  if (load.threads == 0) load.threads = threads;
  if (place->ranks == 1) return command.run();

  share_devices(place->local_rank, place->local_ranks);
  const std::unique_ptr<cluster::Link> link =
      cluster::join_job(*place, {stop_requested, place->rank == 0 ? end_rank_0 : end_follower});
  if (place->rank == 0) {
    load.link = link.get();
    command.run();
  } else {
    follow_leader(*link, *model);
  }
  link->close();
}

}  // namespace quern::cli
