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
template <int kSpan = 1>
BS_INLINE void Butterflies(float (&run)[kRunLength]) {
  BS_UNROLL
  for (int pair = 0; pair < kRunLength / 2; ++pair) {
    const int i = pair / kSpan * 2 * kSpan + pair % kSpan;
    const float first = run[i];
    run[i] = first + run[i + kSpan];
    run[i + kSpan] = first - run[i + kSpan];
  }
  if constexpr (2 * kSpan < kRunLength) Butterflies<2 * kSpan>(run);
}

BS_INLINE void Hadamard(float (&run)[kRunLength]) {
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) run[i] *= HadamardWeight(i);
  Butterflies(run);
  BS_UNROLL
  for (float& value : run) value = FromBf16(ToBf16(value));
}

BS_INLINE void InverseHadamard(float (&run)[kRunLength]) {
  Butterflies(run);
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) run[i] *= HadamardWeight(i);
}

}  // namespace blockscale
