// A model whose layers are split over the ranks of a job. Rank 0 schedules, and each step goes
// round the ring: every rank runs its layers and hands their values on, and the last sends tokens
// back.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cluster/link.h"
#include "engine/fitting.h"
#include "gguf/file.h"

namespace quern {

/// On rank 0: all ranks' sites, of which its own is the first. Throws if a rank has failed, or has
/// another file or version.
std::vector<Site> gather_sites(cluster::Link& link, const gguf::File& file, const Site& own);

/// On rank 0: has every rank load its parts. The program takes as many steps in flight as there are
/// ranks, and none may name a token that an earlier one sampled.
std::unique_ptr<Program> lead_ranks(cluster::Link& link, const models::Model& model, const Fit& fit,
                                    Backend& device, int threads, const Reporter& reporter);

/// On every other rank: works until rank 0 closes its link. Failures go to rank 0, to be told
/// there. Of the options, only the device, the threads and the budgets count.
void follow_rank_0(cluster::Link& link, const std::function<gguf::File()>& open,
                   const LoadOptions& options);

}  // namespace quern
