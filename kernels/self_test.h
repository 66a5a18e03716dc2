// Checks a back end's kernels against the reference, and drops those that disagree.
#pragma once

#include <vector>

#include "kernels/host_tensor.h"

namespace blockscale {

struct SelfTestReport {
  std::vector<std::string> dropped;  // "operation kernel: what was wrong", for the log.
  absl::Status status;               // An error if some case is left with no working kernel.
};

// Every operation but GEMM, in a few tens of milliseconds.
SelfTestReport SelfTest(Backend& backend);
SelfTestReport SelfTestGemm(Backend& backend);

// The norm of (actual - expected) over the norm of expected.
double RelativeError(const HostTensor& actual, const HostTensor& expected);

// What RelativeError a back end's GEMM stays under, with fp32 output, against fp64 sums.
double GemmErrorBound(const Backend& backend);

}  // namespace blockscale
