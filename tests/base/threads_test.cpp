#include <gtest/gtest.h>

#include <chrono>
#include <ctime>

#include "base/machine.h"
#include "base/thread_pool.h"
#include "support/errors.h"
#include "support/temp_dir.h"

namespace quern {
namespace {

TEST(ThreadPool, RunsEveryTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    for (int tasks = 0; tasks < 300; ++tasks) {
      std::vector<int> runs(tasks);
      const auto count = [&](int64_t task, int thread) { runs[task] += thread < threads; };
      pool.for_each(tasks, count);
      ASSERT_THAT(runs, testing::Each(1));
      pool.for_each(tasks, count, 16);
      ASSERT_THAT(runs, testing::Each(2));
    }
  }
}

TEST(ThreadPool, SleepsWhenIdleAndWakesAllThreads) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);

  // No task ends until all three have begun.
  std::atomic<int> begun = 0;
  std::atomic<int> threads_seen = 0;
  pool.for_each(3, [&](int64_t, int thread) {
    threads_seen |= 1 << thread;
    for (++begun; begun < 3;) std::this_thread::yield();
  });
  EXPECT_EQ(threads_seen, 0b111);
}

TEST(ThreadPool, PassesAnErrorOnAndCarriesOn) {
  ThreadPool pool(3);
  const auto failing = [](int64_t task, int) { require(task != 70, "task {} failed", task); };
  EXPECT_THAT([&] { pool.for_each(100, failing); }, refuses("task 70 failed"));
  std::atomic<int> runs = 0;
  pool.for_each(100, [&](int64_t, int) { ++runs; });
  EXPECT_EQ(runs, 100);
}

TEST(ThreadPool, RefusesAbsurdCounts) {
  EXPECT_THAT([] { ThreadPool pool(100'000); }, refuses("the limit is 1024"));
}

TEST(CpuQuota, IsTheTightestOfAGroupAndItsAncestors) {
  const TempDir root;
  root.write("proc/self/cgroup", "0::/pod/box\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
}

TEST(CpuQuota, ReadsVersionOne) {
  const TempDir root;
  root.write("proc/self/cgroup", "5:memory:/box\n4:cpu,cpuacct:/box\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(cpu_quota(root.path()), 3);
}

TEST(MemoryLimit, IsReadInBothVersions) {
  const TempDir root;
  root.write("proc/self/cgroup", "5:memory:/box\n0::/pod\n");
  root.write("sys/fs/cgroup/pod/memory.max", "max\n");
  EXPECT_EQ(memory_limit(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/memory/box/memory.limit_in_bytes", "4294967296\n");
  EXPECT_EQ(memory_limit(root.path()), 0x1p32);
  root.write("sys/fs/cgroup/pod/memory.max", "2147483648\n");
  EXPECT_EQ(memory_limit(root.path()), 0x1p31);
}

TEST(AvailableMemory, IsWhatTheMachineAndEveryGroupHaveLeft) {
  const TempDir root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nHugePages_Total: 0\nMemAvailable:   4000 kB\n");
  EXPECT_EQ(available_memory(root.path()), 4096000);
  root.write("proc/self/cgroup", "0::/pod/box\n");
  root.write("sys/fs/cgroup/pod/memory.max", "3000000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1000000\nfile 1900000\n");
  root.write("sys/fs/cgroup/pod/box/memory.max", "2500000\n");
  EXPECT_EQ(available_memory(root.path()), 2000000);
}

}  // namespace
}  // namespace quern
