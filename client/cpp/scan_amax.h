// A tensor's largest magnitude, found without a server.
#pragma once

#include "kernels/format/tensor.h"

namespace blockscale {

// NaN or Inf if the tensor holds one. REQUIRES: it is unquantized, and passes CheckTensor.
float ScanAmax(const TensorRef& input);

}  // namespace blockscale
