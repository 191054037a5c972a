#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace quern::cluster {

using Bytes = std::vector<std::byte>;

/// Carries messages between the ranks of a job, in order between any two. One caller at a time.
/// Its functions throw once the job has lost a rank.
class Link {
 public:
  struct Place {
    int rank = 0;
    int ranks = 1;
    int local_rank = 0;  ///< among those on this machine
    int local_ranks = 1;
  };

  virtual ~Link() = default;
  virtual const Place& place() const = 0;
  /// Does not wait for the receiver.
  virtual void send(int rank, Bytes message) = 0;
  /// Waits for a message from any rank. None once rank 0 has closed its link.
  virtual std::optional<Bytes> receive() = 0;
  /// Ends a job that has gone well, together with all other ranks.
  virtual void close() = 0;
};

}  // namespace quern::cluster
