// Runs the built program as a user or a script would.
#pragma once

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/types.h>

#include <string>
#include <vector>

#include "gguf/file.h"
#include "support/temp_dir.h"

namespace quern::cli {

using Arguments = std::vector<std::string>;

Arguments operator+(Arguments first, const Arguments& second);

struct Outcome {
  int status = 0;  ///< 128 and the signal's number, if one ended the program
  std::string out;
  std::string err;
  double seconds = 0;  ///< of processor time, which a busy machine does not stretch
};

void PrintTo(const Outcome& outcome, std::ostream* stream);

/// Ended with `status`, no result, and one line that holds `cause`.
MATCHER_P2(ends_with_one_line, status, cause, "") {
  return arg.status == status && arg.out.empty() && arg.err.find(cause) != std::string::npos &&
         arg.err.find('\n') + 1 == arg.err.size();
}

struct Surroundings {
  std::string input;
  int in = -1;   ///< a descriptor to read in place of `input`
  int out = -1;  ///< a descriptor to write in place of `Outcome::out`
  rlim_t memory = RLIM_INFINITY;
  rlim_t file_size = RLIM_INFINITY;
  std::string terminal;  ///< the path of one, to serve as all three streams
};

/// The running program. Its model cache is in `home`, and it is told that there is no network.
class Process {
 public:
  Process(const TempDir& home, const Arguments& arguments, const Surroundings& surroundings = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void send(int signal) const;
  Outcome wait();

 private:
  TempDir streams_;
  pid_t id_;
};

class Cli : public testing::Test {
 protected:
  Cli();

  Outcome quern(const Arguments& arguments, const Surroundings& surroundings = {}) const {
    return Process(home, arguments, surroundings).wait();
  }
  /// The output of a run that must succeed.
  std::string output(const Arguments& arguments, const Surroundings& surroundings = {}) const;
  std::string save(std::string_view name, const gguf::File& file) const;

  TempDir home;
  std::string model;
};

/// A model that answers anything with one byte, again and again.
gguf::File parrot(char byte, int context);

}  // namespace quern::cli
