// What the benchmarks share.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "kernels/devices.h"

namespace blockscale {

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

inline double SecondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Setup {
  Backend& backend;
  std::string kernel;  // Empty for the back end's own choice.

  bool on_host() const { return backend.info().shares_host_memory; }
};

// For a program whose usage is: [--benchmark_* flags] [DEVICE [KERNEL]]
inline int RunBenchmarks(int argc, char** argv, void (*register_all)(const Setup&)) try {
  benchmark::Initialize(&argc, argv);
  // The pool holds the scratch memory of a whole batch of calls, so that none is timed allocating.
  const auto backend = OpenDevice(argc > 1 ? argv[1] : "auto", {.pooled_bytes = int64_t{8} << 30});
  Check(backend.status());
  const Setup setup{**backend, argc > 2 ? argv[2] : ""};
  if (!setup.kernel.empty() && !setup.backend.KernelNames().contains(setup.kernel))
    Check(Invalid("no kernel is called ", Quoted(setup.kernel)));
  benchmark::AddCustomContext("device", setup.backend.info().name);
  register_all(setup);
  benchmark::RunSpecifiedBenchmarks();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}

}  // namespace blockscale
