#include "base/machine.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <latch>

#include "base/thread_pool.h"

namespace treadle {
namespace {

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5, 19}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> runs(round % 23);
      pool.run(round % 23, [&](int task, int thread) {
        runs[task] += ++busy.at(thread);
        if (round % 5 == 0) std::this_thread::yield();
        --busy[thread];
      });
      for (const int count : runs) ASSERT_EQ(count, 1);
    }
  }
}

TEST(ThreadPool, ALoneTaskCanRunALoop) {
  ThreadPool pool(3);
  std::atomic<int> runs = 0;
  pool.run(1, [&](int, int) { pool.run(7, [&](int, int) { ++runs; }); });
  EXPECT_EQ(runs, 7);
}

TEST(ThreadPool, SleepsWithMemoryLeftToFetchThatIsGone) {
  ThreadPool pool(3);
  std::latch all(pool.size());
  pool.run(pool.size(), [&](int, int thread) {
    const auto memory = make_lazy_array<std::byte>(size_t{1} << 30);
    Lookahead ahead{.bytes = size_t{1} << 30};
    ahead.streams.fill(memory.get());
    pool.fetch_when_idle(thread, ahead, ahead);
    all.arrive_and_wait();
  });
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 10);
}

TEST(ThreadPool, SleepsWhenIdleAndWakesEveryThread) {
  ThreadPool pool(4);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 10);
  std::latch all(pool.size());
  pool.run(pool.size(), [&](int, int) { all.arrive_and_wait(); });
}

TEST(ThreadPool, ThrowsWhatATaskThrewAndCarriesOn) {
  ThreadPool pool(3);
  const auto faulty = [](int task, int) {
    if (task % 7 == 3) throw std::range_error("a task");
  };
  EXPECT_THROW(pool.run(50, faulty), std::range_error);
  std::atomic<int> runs = 0;
  pool.run(50, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 50);
}

#ifdef __linux__

/// A folder that stands in for /proc and /sys.
class Machine : public testing::Test {
 protected:
  ~Machine() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  std::filesystem::path root_ = testing::TempDir() + "machine-" + std::to_string(getpid());
};

TEST_F(Machine, ProcessorsFollowAffinity) {
  std::thread([this] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_processors(root_), 1);
  }).join();
}

TEST_F(Machine, ProcessorsFollowTheQuotaOfAnyAncestor) {
  const int all = usable_processors(root_);
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_processors(root_), all);
  write("sys/fs/cgroup/outer/cpu.max", "50000 100000\n");
  EXPECT_EQ(usable_processors(root_), 1);

  write("proc/self/cgroup", "4:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_processors(root_), all);
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(usable_processors(root_), 1);
}

TEST_F(Machine, MemoryFollowsALimitAndCountsCachedFilesAsFree) {
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n");
  EXPECT_EQ(available_memory(root_), 4000 * 1024);
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "1000000\n");
  write("sys/fs/cgroup/job/memory.current", "700000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 400000\ninactive_file 200000\nactive_file 100000\n");
  EXPECT_EQ(available_memory(root_), 600000);
}

#endif

}  // namespace
}  // namespace treadle
