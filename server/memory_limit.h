// The memory that this process may use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace blockscale::server {

// The least of the machine's memory and the limits of the process's cgroup and those above it.
// `root` is where /proc and /sys are found.
int64_t MemoryLimit(const std::filesystem::path& root = "/");

}  // namespace blockscale::server
