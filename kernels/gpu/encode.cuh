// One thread's run of 16 values to codes.
#pragma once

#include "kernels/format/rounding.h"
#include "kernels/gpu/launchers.h"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {

using Run = float[kRunLength];

// 16 FP8 codes, or 16 FP4 codes in the first two words.
using Codes = Words<4>;

template <Element kElement>
BS_DEVICE Codes EncodeInHardware(const Run& scaled) {
  constexpr int kBits = 8 / CodesPerByte(kElement);
  Codes codes{};
  BS_UNROLL
  for (int i = 0; i < kRunLength; i += 2) {
    codes.at[i * kBits / 32] |= EncodePair<kElement>({scaled[i], scaled[i + 1]})
                                << (i * kBits % 32);
  }
  return codes;
}

// An E2M1 code is the least of 2v, v + 2, v / 2 + 4 and 7, rounded to even. Adding 2^23 inside each
// multiply-add does that rounding and leaves the code in the low bits. REQUIRES: no NaN.
BS_DEVICE Codes EncodeFp4InSoftware(const Run& scaled) {
  constexpr float kAnchor = 0x1p23F;
  Codes codes{};
  BS_UNROLL
  for (int word = 0; word < 2; ++word) {
    uint32_t magnitudes = 0;
    uint32_t signs = 0;
    BS_UNROLL
    for (int i = 8 * word + 7; i >= 8 * word; --i) {
      const float v = fabsf(scaled[i]);
      const float code = fminf(fminf(fmaf(v, 2, kAnchor), v + (kAnchor + 2)),
                               fminf(fmaf(v, 0.5F, kAnchor + 4), kAnchor + 7));
      magnitudes = magnitudes * 16 + BitsOf(code);
      signs = (signs << 4) | (BitsOf(scaled[i]) >> 28);
    }
    codes.at[word] = (magnitudes - BitsOf(kAnchor) * 0x11111111) | (signs & 0x88888888);
  }
  return codes;
}

template <typename CodeOf>
BS_DEVICE Codes PackCodes(bool fp4, const CodeOf& code_of) {
  Codes bytes{};
  Codes nibbles{};
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    const uint32_t code = code_of(i);
    bytes.at[i / 4] |= code << (i % 4 * 8);
    nibbles.at[i / 8] |= code << (i % 8 * 4);
  }
  return fp4 ? nibbles : bytes;
}

// Scales `run` in place. Returns whether the result can hold no NaN.
BS_DEVICE bool ScaleRun(const Recipe& recipe, float factor, bool finite, Run& run) {
  const bool divide = RuleDivides(recipe.scale_rule);
  const bool regular = finite && IsFinite(factor) && factor != 0;
  if (regular && !divide) {
    BS_UNROLL
    for (float& value : run) value *= factor;
  } else {
    BS_UNROLL
    for (float& value : run) value = ApplyFactor(divide, factor, value);
  }
  return regular;
}

// To nearest even.
BS_DEVICE Codes EncodeRun(Element element, const ElementSpec& spec, Casts casts, bool no_nan,
                          const Run& scaled) {
  if (no_nan && casts == Casts::kHardware && ConvertsInHardware(element)) {
    if (IsE4M3(element)) return EncodeInHardware<Element::kE4M3>(scaled);
    if (element != Element::kE2M1) return EncodeInHardware<Element::kE5M2>(scaled);
    return EncodeInHardware<Element::kE2M1>(scaled);
  }
  if (no_nan && element == Element::kE2M1) return EncodeFp4InSoftware(scaled);
  return PackCodes(element == Element::kE2M1, [&](int i) { return Encode(spec, scaled[i]); });
}

// Stores a run that starts inside its line, in a plane that is not untransposed.
BS_DEVICE void StoreRun(Element element, const Plane& plane, int64_t line, int64_t first,
                        Codes codes) {
  uint8_t* const row = plane.data + line * plane.pitch;
  const int64_t count = plane.length - first;
  if (element != Element::kE2M1) return codes.Store<uint8_t>(row + first, count);
  Words<2> nibbles{{codes.at[0], codes.at[1]}};
  if (count < kRunLength) {  // In a poisoned block, even the zeros past the end have a code.
    const uint64_t kept = (uint64_t{1} << (4 * count)) - 1;
    nibbles.at[0] &= static_cast<uint32_t>(kept);
    nibbles.at[1] &= static_cast<uint32_t>(kept >> 32);
  }
  nibbles.Store<uint8_t>(row + (first >> 1), (count + 1) >> 1);
}

// Stores the scale if this run is the one that does so for its block.
BS_DEVICE void StoreRunScale(Block block, const Plane& plane, int64_t line, int64_t first,
                             uint32_t stored) {
  if ((first & (BlockLength(block) - 1)) != 0 || !OwnsScaleRow(plane.map, line)) return;
  StoreScale(plane.map, plane.scales, ScaleIndex(plane.map, line, first >> BlockShift(block)),
             stored);
}

}  // namespace blockscale::gpu
