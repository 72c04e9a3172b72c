// Every call that differs between Linux and macOS is in this file.

#include "base/machine.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/integers.h"

namespace treadle {

namespace fs = std::filesystem;

#ifdef __APPLE__

namespace {

template <class T>
T read_sysctl(const char* name) {
  T value = 0;
  size_t size = sizeof value;
  if (sysctlbyname(name, &value, &size, nullptr, 0) != 0) {
    fail("cannot read {}: {}", name, std::strerror(errno));
  }
  return value;
}

void advise(void* /*memory*/, size_t /*bytes*/, Usage /*usage*/) {}  // It has one page size.

}  // namespace

/// The performance cores: a loop would wait for the others.
int usable_processors(const fs::path& /*root*/) {
  return read_sysctl<int>("hw.perflevel0.logicalcpu");
}

int64_t available_memory(const fs::path& /*root*/) {
  // The percentage that `memory_pressure` reports as free.
  return read_sysctl<int64_t>("hw.memsize") / 100 * read_sysctl<int>("kern.memorystatus_level");
}

#else

namespace {

/// The number that follows the word `label` in a file, or with no label the one that begins it.
std::optional<int64_t> read_number(const fs::path& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's control groups and all their ancestors: those of version 2, and
/// those of version 1 for `controller`.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, names, group; std::getline(file, id, ':') &&
                                     std::getline(file, names, ':') && std::getline(file, group);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    folders.push_back(root / "sys/fs/cgroup" / names);
    for (const fs::path& part : fs::path(group).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

void advise(void* memory, size_t bytes, Usage usage) {
  madvise(memory, bytes, usage == Usage::dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

}  // namespace

int usable_processors(const fs::path& root) {
  cpu_set_t allowed;
  int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  for (const fs::path& group : control_groups(root, "cpu")) {
    int64_t quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_number(group / "cpu.cfs_period_us").value_or(0);
    std::ifstream(group / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) count = std::min(count, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

int64_t available_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) fail("cannot read MemAvailable from {}", (root / "proc/meminfo").string());
  int64_t bytes = *kibibytes * 1024;

  struct Names {
    const char *limit, *usage;
    std::string statistic_prefix;
  };
  for (const fs::path& group : control_groups(root, "memory")) {
    for (const Names& names : {Names{"memory.max", "memory.current", ""},
                               Names{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}}) {
      const auto limit = read_number(group / names.limit);
      if (!limit) continue;
      // Cached files count as used, but give way.
      int64_t used = read_number(group / names.usage).value_or(0);
      for (const char* cached : {"active_file", "inactive_file"}) {
        used -= read_number(group / "memory.stat", names.statistic_prefix + cached).value_or(0);
      }
      bytes = std::min(bytes, *limit - std::max<int64_t>(used, 0));
    }
  }
  return std::max<int64_t>(bytes, 0);
}

#endif

bool enable_matrix_tiles() {
#ifdef SYS_arch_prctl
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void Unmapper::operator()(void* memory) const { munmap(memory, bytes); }

void* map_zeros(size_t bytes, Usage usage) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) fail("cannot reserve {} bytes: {}", bytes, std::strerror(errno));
  advise(memory, bytes, usage);
  return memory;
}

}  // namespace treadle
