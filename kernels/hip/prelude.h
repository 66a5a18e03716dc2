// The build puts this before each source that the HIP compiler reads. It gives what nvcc has
// without any header.
#pragma once

#include <hip/hip_runtime.h>

namespace blockscale {

// Hides HIP's device memcpy, which is a loop over bytes.
__host__ __device__ __forceinline__ void memcpy(void* to, const void* from, size_t bytes) {
  __builtin_memcpy(to, from, bytes);
}

}  // namespace blockscale
