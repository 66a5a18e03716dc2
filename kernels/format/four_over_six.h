// Four-over-six: an NVFP4 block maps its maximum to 4 instead of 6 when that loses less.
#pragma once

#include "kernels/format/scale_rule.h"

namespace blockscale {

struct ScaleCandidates {
  BlockScale six;
  BlockScale four;  // Wins only if its summed error is strictly smaller.
};

BS_INLINE ScaleCandidates FourOverSixCandidates(const ScaleContext& context, float amax) {
  const float unrounded = (amax / 6) * context.encode;
  return {NvTeScale(context, unrounded), NvTeScale(context, unrounded * 1.5F)};
}

// One element's error under a candidate. A line's 16 are summed first to last, from zero; a 16x16
// block then folds its line sums, i with i+8, then +4, +2 and +1.
BS_INLINE float CandidateError(FourOverSix metric, const ScaleContext& context, BlockScale scale,
                               float value) {
  constexpr ElementSpec kE2M1 = SpecOf(Element::kE2M1);
  const float element = Decode(kE2M1, Encode(kE2M1, value * scale.factor));
  const float block_scale = Decode(SpecOf(Element::kE4M3), scale.stored);
  const float error = ((element * block_scale) * context.global) / context.range - value;
  return metric == FourOverSix::kMae ? Magnitude(error) : error * error;
}

}  // namespace blockscale
