// The GEMM kernels that only NVIDIA chips have.
#pragma once

#include "kernels/backend.h"

namespace blockscale::cuda {

// Those that cuBLASLt serves, for a chip of this major compute capability.
void AddCublasLtKernels(Backend& backend, int major);

bool SuitsHopperGemm(const GemmArgs& args);
absl::Status HopperGemm(Stream& stream, const GemmArgs& args);

}  // namespace blockscale::cuda
