// Transformer Engine's random Hadamard transform, over runs of 16 along a columnwise line.
// A last run shorter than 16 is left as it is: cutting its transform short would lose values.
#pragma once

#include "kernels/format/dtype.h"

namespace blockscale {

inline constexpr int kRunLength = 16;

// A quarter, with the sign of "+++-+------+-+--" at `index`.
BS_INLINE constexpr float HadamardWeight(int index) {
  return ((0xD7E8 >> index) & 1) != 0 ? -0.25F : 0.25F;
}

// The order of these sums is part of the byte contract: spans 1, 2, 4, then 8.
BS_INLINE void Butterflies(float (&run)[kRunLength]) {
  BS_UNROLL
  for (int span = 1; span < kRunLength; span *= 2) {
    BS_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      if ((i & span) != 0) continue;
      const float first = run[i];
      run[i] = first + run[i | span];
      run[i | span] = first - run[i | span];
    }
  }
}

BS_INLINE void Hadamard(float (&run)[kRunLength]) {
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) run[i] *= HadamardWeight(i);
  Butterflies(run);
  BS_UNROLL
  for (float& value : run) value = RoundTo(DType::kBf16, value);
}

BS_INLINE void InverseHadamard(float (&run)[kRunLength]) {
  Butterflies(run);
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) run[i] *= HadamardWeight(i);
}

}  // namespace blockscale
