// What a host, OpenCL's or Metal's, supplies to the portable back end. Failures throw `Error`, with
// the device's name and the driver's message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quern::portable {

struct Limits {
  int group_threads = 0;      ///< in one work-group
  int64_t local_bytes = 0;    ///< of one work-group
  int64_t buffer_bytes = 0;   ///< of one allocation
  uint64_t memory = 0;        ///< of all allocations
  int processors = 1;         ///< compute units, or GPU cores
  bool integer_dots = false;  ///< the dialect's `dot4` is one instruction
  bool own_memory = false;    ///< apart from the host's
};

class Buffer {
 public:
  virtual ~Buffer() = default;
};

/// Memory that the host reads and writes, and that a queue copies from and to.
class Staging {
 public:
  virtual ~Staging() = default;
  virtual std::span<std::byte> bytes() const = 0;
};

/// A program is `defines`, then the host's half of the dialect, then `text`.
struct ProgramText {
  std::string name;  ///< for messages, such as "q4_k products"
  std::string defines;
  std::string text;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  /// The largest work-group that it can run in, as it was compiled.
  virtual int most_threads() const = 0;
};

/// A compiled program. It outlives its kernels.
class Library {
 public:
  virtual ~Library() = default;
  virtual std::unique_ptr<Kernel> kernel(const char* name) = 0;
};

/// Work-groups, at least one each way.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

struct Launch {
  Kernel& kernel;
  Grid grid;
  int threads;                             ///< of each work-group, in one dimension
  std::span<const std::byte> job;          ///< argument 0, by value
  std::span<const Buffer* const> buffers;  ///< arguments 1 and on; never null, and may repeat
};

/// A stretch of a copy, in bytes. Each is a multiple of 4.
struct Stretch {
  int64_t from = 0;
  int64_t to = 0;
  int64_t bytes = 0;
};

/// Runs commands in order: each sees what all before it wrote. Its destructor waits for them.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual void launch(const Launch& launch) = 0;
  virtual void write(const Staging& from, Buffer& to, Stretch stretch) = 0;
  virtual void read(const Buffer& from, Staging& to, Stretch stretch) = 0;
  /// Within one buffer. The two places do not overlap.
  virtual void copy(Buffer& buffer, Stretch stretch) = 0;

  /// Starts all commands so far, as the flight with that number below `kStepsInFlight`.
  virtual void commit(int flight) = 0;
  /// Returns when the flight's commands have ended.
  virtual void wait(int flight) = 0;

  /// The seconds of each launch so far, once all have ended, if the queue is a timed one.
  virtual std::vector<double> launch_seconds() { return {}; }
};

/// It outlives all that it makes.
class Device {
 public:
  virtual ~Device() = default;

  /// As `--device` spells it.
  virtual std::string name() const = 0;
  /// The hardware, for people.
  virtual std::string description() const = 0;
  virtual Limits limits() const = 0;

  /// From 16 bytes to `Limits::buffer_bytes`, aligned to 16, with any contents.
  virtual std::unique_ptr<Buffer> allocate(int64_t bytes) = 0;
  virtual std::unique_ptr<Staging> allocate_staging(int64_t bytes) = 0;
  /// Copies at once, into a buffer that no queue is using. Several threads may call it together.
  virtual void upload(std::span<const std::byte> from, Buffer& to, int64_t offset) = 0;

  virtual std::unique_ptr<Library> build(const ProgramText& program) = 0;
  /// A host that keeps no time may ignore `timed`.
  virtual std::unique_ptr<Queue> make_queue(bool timed) = 0;
};

}  // namespace quern::portable
