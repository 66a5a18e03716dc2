// One cuBLASLt product. The library is loaded when it is first needed, and its plans are kept.
#pragma once

#include "kernels/backend.h"

namespace blockscale::cuda {

enum class LtType : uint8_t { kBf16, kFp16, kFp32, kE4M3, kE5M2, kE2M1 };

enum class LtScales : uint8_t {
  kNone,
  kE4M3Per16,      // VEC16_UE4M3, swizzled.
  kE8M0Per32,      // VEC32_UE8M0, swizzled.
  kFp32Per128,     // VEC128_32F, in the hopper layout.
  kFp32PerSquare,  // BLK128x128_32F, in the hopper layout.
};

// Row-major. Addresses and pitches are multiples of 16 bytes.
struct LtMatrix {
  LtType type = LtType::kFp32;
  const uint8_t* data = nullptr;
  int64_t pitch = 0;  // In bytes.
  LtScales scaling = LtScales::kNone;
  const uint8_t* scales = nullptr;
};

// d[m, n] = alpha * a[m, k] * transpose(b[n, k])
struct LtProduct {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  float alpha = 1;
  LtMatrix a;
  LtMatrix b;
  LtMatrix d;
};

inline constexpr int64_t kLtWorkspaceBytes = int64_t{32} << 20;

// UNIMPLEMENTED if the library is absent, or has no algorithm for the product on this chip.
absl::Status LtMultiply(Stream& stream, const LtProduct& product, uint8_t* workspace);

}  // namespace blockscale::cuda
