// What the CPU GEMM keeps between calls.
#pragma once

#include <atomic>
#include <cstdint>

namespace blockscale::cpu {

// Of the whole process. Each thread that has run a GEMM keeps its panels until it ends.
inline std::atomic<int64_t> gemm_panel_bytes = 0;

}  // namespace blockscale::cpu
