#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/machine.h"

namespace quern {
namespace {

// Longer than the gap between two steps of a model, and too short to show as load.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// A claim leaves most of a share for others, so that threads end together.
constexpr int64_t kClaimsAhead = 4;

/// Spins until `ready()`, or gives up. It yields now and then, in case the thread that it waits
/// for needs this core.
template <typename Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int checked_count(int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "{} threads were asked for; the limit is {}",
          threads, kMaxThreads);
  return threads > 0 ? threads : machine().usable_cores;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(checked_count(threads)) {
  try {
    for (int thread = 1; thread < size(); ++thread) {
      threads_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads ({}); ask for fewer", size(), error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(int64_t tasks, int most_claimed, const void* body, Call call) {
  if (tasks <= 1 || size() == 1) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  most_claimed_ = most_claimed;
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(tasks * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = tasks * (thread + 1) / size();
  }
  ++epoch_;
  epoch_.notify_all();
  work(0);
  ++epoch_;
  while (!spin_until([&] { return working_ == 0; })) {
    if (const int working = working_) working_.wait(working);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::work(int thread) {
  try {
    for (int i = 0; i < size(); ++i) {
      Share& share = shares_[(thread + i) % size()];
      for (int64_t left; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
        const int64_t count = std::clamp<int64_t>(left / kClaimsAhead, 1, most_claimed_);
        const int64_t first = share.next.fetch_add(count, std::memory_order_relaxed);
        for (int64_t task = first; task < std::min(first + count, share.end); ++task) {
          call_(body_, task, thread);
        }
      }
    }
  } catch (...) {
    for (Share& share : shares_) share.next.store(share.end, std::memory_order_relaxed);
    const std::scoped_lock lock(error_mutex_);
    if (!error_) error_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return epoch_ != seen; })) epoch_.wait(seen);
    seen = epoch_;
    if (seen % 2 == 0) continue;
    ++working_;
    if (epoch_ == seen) work(thread);
    if (--working_ == 0) working_.notify_one();
  }
}

}  // namespace quern
