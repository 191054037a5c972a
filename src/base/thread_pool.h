#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace quern {

constexpr int kMaxThreads = 1024;

/// Runs numbered tasks on a fixed set of threads, the caller's among them. Each thread starts on
/// its own contiguous share, so that it streams through memory, and then helps with the others'.
/// Idle threads spin for a moment, because a model's next operation is microseconds away, and
/// then sleep. One caller at a time.
class ThreadPool {
 public:
  /// With 0, one thread for each physical core that affinity and the cgroup's quota allow.
  explicit ThreadPool(int threads = 0);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  /// Calls `body(task, thread)` for each task below `tasks`, with `thread` below `size()` and 0 for
  /// the caller. Allocates nothing. Rethrows the first exception, once all threads have stopped.
  /// A thread takes up to `most_claimed` tasks at once, which suits those that are short and alike.
  template <typename Body>
  void for_each(int64_t tasks, const Body& body, int most_claimed = 1) {
    run(tasks, most_claimed, &body, [](const void* erased, int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int64_t task, int thread);

  struct alignas(128) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void run(int64_t tasks, int most_claimed, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int most_claimed_ = 1;
  std::atomic<bool> stopping_ = false;
  // Odd while a job is open. A thread that comes late skips the job, and nobody waits for it.
  alignas(128) std::atomic<uint32_t> epoch_ = 0;
  alignas(128) std::atomic<int> working_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
};

}  // namespace quern
