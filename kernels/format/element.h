// The FP8 and FP4 element codecs. They are free of branches so that loops over them vectorise.
#pragma once

#include "kernels/format/dtype.h"

namespace blockscale {

enum class Element : uint8_t { kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz, kE2M1 };

struct ElementSpec {
  int mantissa_bits;
  int bias;
  float max;
  int max_exponent;
  uint32_t max_code;
  uint32_t nan_code;  // What NaN encodes to. FP4 has no NaN and takes +6.
  uint32_t sign_bit;
  bool unsigned_zero;  // The code of -0 is the NaN.
};

BS_INLINE constexpr ElementSpec SpecOf(Element element) {
  switch (element) {
    case Element::kE4M3:
      return {3, 7, 448.0F, 8, 0x7E, 0x7F, 0x80, false};
    case Element::kE5M2:
      return {2, 15, 57344.0F, 15, 0x7B, 0x7F, 0x80, false};
    case Element::kE4M3Fnuz:
      return {3, 8, 240.0F, 7, 0x7F, 0x80, 0x80, true};
    case Element::kE5M2Fnuz:
      return {2, 16, 57344.0F, 15, 0x7F, 0x80, 0x80, true};
    case Element::kE2M1:
      break;
  }
  return {1, 1, 6.0F, 2, 0x7, 0x7, 0x8, false};
}

BS_INLINE constexpr int64_t CodesPerByte(Element element) {
  return element == Element::kE2M1 ? 2 : 1;
}

// Completes the code of |value| with the sign of `value`, or replaces it if that is NaN.
BS_INLINE uint32_t WithSign(const ElementSpec& spec, uint32_t code, float value) {
  const uint32_t sign = BitsOf(value) >> 31 != 0 ? spec.sign_bit : 0;
  const uint32_t sign_of_zero = spec.unsigned_zero ? 0 : sign;
  const uint32_t signed_code = code | (code == 0 ? sign_of_zero : sign);
  return IsNan(value) ? spec.nan_code : signed_code;
}

// Saturates, then rounds to nearest even.
BS_INLINE uint32_t Encode(const ElementSpec& spec, float value) {
  const float clamped = Smaller(spec.max, Magnitude(value));
  return WithSign(spec, RoundToCode(clamped, spec.mantissa_bits, spec.bias), value);
}

// Saturates, then rounds away from zero if more than `threshold` of a step would be lost.
// 0.5 sends ties toward zero; a uniform threshold in [0, 1) rounds stochastically.
BS_INLINE uint32_t EncodeWithThreshold(const ElementSpec& spec, float value, float threshold) {
  const float clamped = Smaller(spec.max, Magnitude(value));
  const uint32_t smallest_normal = 128 - spec.bias;
  const uint32_t exponent = Larger(BitsOf(clamped) >> 23, smallest_normal);
  const float steps = clamped * FloatOf((254 + spec.mantissa_bits - exponent) << 23);
  const int whole = static_cast<int>(steps);
  const uint32_t rounded = whole + (steps - static_cast<float>(whole) > threshold ? 1 : 0);
  return WithSign(spec, rounded + ((exponent - smallest_normal) << spec.mantissa_bits), value);
}

BS_INLINE float Decode(const ElementSpec& spec, uint32_t code) {
  const uint32_t magnitude = code & (spec.sign_bit - 1);
  const uint32_t normal = (magnitude << (23 - spec.mantissa_bits)) + ((127 - spec.bias) << 23);
  const float step = FloatOf((128 - spec.bias - spec.mantissa_bits) << 23);
  const uint32_t subnormal = BitsOf(static_cast<float>(static_cast<int>(magnitude)) * step);
  uint32_t bits = magnitude >> spec.mantissa_bits == 0 ? subnormal : normal;
  // Past the largest code, a zero mantissa is Inf (E5M2 alone has one) and the rest are NaN.
  const bool zero_mantissa = (magnitude & ((1U << spec.mantissa_bits) - 1)) == 0;
  const uint32_t special = zero_mantissa ? kInfinityBits : kNanBits;
  bits = magnitude > spec.max_code ? special : bits;
  const uint32_t signed_zero = spec.unsigned_zero ? kNanBits : 0x80000000;
  const uint32_t negated = magnitude == 0 ? signed_zero : bits | 0x80000000;
  return FloatOf((code & spec.sign_bit) != 0 ? negated : bits);
}

// 2^(byte - 127). Byte 0 is a subnormal float and byte 255 is NaN, so a shift alone is wrong.
BS_INLINE float DecodeE8M0(uint32_t byte) {
  const uint32_t finite = byte == 0 ? 0x00400000 : byte << 23;
  return FloatOf(byte == 255 ? kNanBits : finite);
}

}  // namespace blockscale
