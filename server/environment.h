// What all calls share.
#pragma once

#include <mutex>

#include "kernels/runner.h"
#include "server/regions.h"
#include "server/store.h"

namespace blockscale::server {

struct Environment {
  Backend& backend;
  const Limits limits;
  const KernelChoice kernel;
  const bool gpu_ipc;
  const Names names;
  Store store{backend, names, limits};
  Regions regions{backend, names, limits};
  std::mutex gemm_test_mutex;
  std::optional<absl::Status> gemm_test_result;
  std::atomic<bool> gemm_test_passed = false;
};

}  // namespace blockscale::server
