// The CPU back end: Highway SIMD over oneTBB's threads.
#pragma once

#include "kernels/backend.h"

namespace blockscale {

// Each operation has one kernel for each instruction set that this CPU runs, best first, named
// "cpu-avx512", "cpu-avx2" and so on.
std::unique_ptr<Backend> NewCpuBackend();

}  // namespace blockscale
