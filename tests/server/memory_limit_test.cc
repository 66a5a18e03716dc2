// Finding the memory limit, and what follows from it.
#include "server/memory_limit.h"

#include <fstream>

#include "kernels/cpu/cpu_backend.h"
#include "server/flags.h"
#include "tests/kernels/cases.h"

namespace blockscale::server {
namespace {

TEST(MemoryLimit, IsTheLeastOfTheCgroupsAboveTheProcess) {
  const std::filesystem::path root = testing::TempDir() + absl::StrCat("cgroup-", getpid());
  const auto write = [&](const std::filesystem::path& path, const char* text) {
    create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  write("proc/self/cgroup", "0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  EXPECT_EQ(MemoryLimit(root), 5000);
  // A version 1 container sees its own group at the top.
  write("proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  EXPECT_EQ(MemoryLimit(root), 7000);
  remove_all(root);
}

TEST(MemoryLimit, BoundsTheThreadsThatKeepGemmPanels) {
  Flags flags;
  flags.memory_limit_bytes = int64_t{4} << 30;
  EXPECT_EQ(flags.MostCpuThreads(), 128);
  flags.memory_limit_bytes = 20 << 20;
  const auto limit = LimitCpuThreads(flags.MostCpuThreads());
  EXPECT_EQ(NewCpuBackend()->info().name, "CPU, 1 threads");
}

}  // namespace
}  // namespace blockscale::server
