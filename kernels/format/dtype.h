// The unquantized number types. Narrowing rounds to nearest even and gives one NaN per type, so
// that outputs are the same bytes on every device.
#pragma once

#include <type_traits>

#include "kernels/format/portable.h"

namespace blockscale {

enum class DType : uint8_t { kBf16, kFp16, kFp32 };

inline constexpr uint16_t kBf16Nan = 0x7FC0;
inline constexpr uint16_t kFp16Nan = 0x7E00;

BS_INLINE constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFp32 ? 4 : 2; }

// Calls `visit` with the dtype as a compile-time constant. For host code.
template <typename Visitor>
[[gnu::always_inline]] inline auto WithDType(DType dtype, const Visitor& visit) {
  if (dtype == DType::kBf16) return visit(std::integral_constant<DType, DType::kBf16>{});
  if (dtype == DType::kFp16) return visit(std::integral_constant<DType, DType::kFp16>{});
  return visit(std::integral_constant<DType, DType::kFp32>{});
}

BS_INLINE float LargestFinite(DType dtype) {
  if (dtype == DType::kFp16) return 65504.0F;
  return dtype == DType::kBf16 ? 0x1.fep127F : kFloatMax;
}

BS_INLINE float FromBf16(uint16_t bits) { return FloatOf(uint32_t{bits} << 16); }

BS_INLINE uint16_t ToBf16(float value) {
  const uint32_t bits = BitsOf(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return static_cast<uint16_t>(IsNan(value) ? kBf16Nan : rounded);
}

BS_INLINE float FromFp16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00 ? 224 : 112;
  const uint32_t subnormal = BitsOf(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const uint32_t widened = magnitude < 0x400 ? subnormal : (magnitude << 13) + (rebias << 23);
  return FloatOf(widened | ((bits & 0x8000U) << 16));
}

// The power of two whose last place is a float format's step at this magnitude. Adding it makes
// the FPU round to that format.
BS_INLINE float RoundingAnchor(float magnitude, int mantissa_bits, int bias) {
  const uint32_t smallest_normal = static_cast<uint32_t>(128 - bias) << 23;
  const uint32_t binade = Larger(BitsOf(magnitude) & kInfinityBits, smallest_normal);
  return FloatOf(binade + (static_cast<uint32_t>(23 - mantissa_bits) << 23));
}

// The code of a non-negative finite value in a float format with subnormals, rounded to nearest
// even.
BS_INLINE uint32_t RoundToCode(float magnitude, int mantissa_bits, int bias) {
  const float anchor = RoundingAnchor(magnitude, mantissa_bits, bias);
  const uint32_t steps = BitsOf(magnitude + anchor) - BitsOf(anchor);
  const uint32_t binades = (BitsOf(anchor) >> 23) - (151 - mantissa_bits - bias);
  return steps + (binades << mantissa_bits);
}

BS_INLINE uint16_t ToFp16(float value) {
  const uint32_t code = RoundToCode(Smaller(65536.0F, Magnitude(value)), 10, 15);
  return static_cast<uint16_t>(IsNan(value) ? kFp16Nan : code | ((BitsOf(value) >> 16) & 0x8000));
}

BS_INLINE float RoundTo(DType dtype, float value) {
  if (dtype == DType::kFp32) return value;
  return dtype == DType::kBf16 ? FromBf16(ToBf16(value)) : FromFp16(ToFp16(value));
}

BS_INLINE float LoadValue(DType dtype, const uint8_t* array, int64_t index) {
  if (dtype == DType::kFp32) return LoadAt<float>(array, index);
  const auto bits = LoadAt<uint16_t>(array, index);
  return dtype == DType::kBf16 ? FromBf16(bits) : FromFp16(bits);
}

BS_INLINE void StoreValue(DType dtype, uint8_t* array, int64_t index, float value) {
  if (dtype == DType::kFp32) {
    StoreAt<uint32_t>(array, index, IsNan(value) ? kNanBits : BitsOf(value));
  } else {
    StoreAt<uint16_t>(array, index, dtype == DType::kBf16 ? ToBf16(value) : ToFp16(value));
  }
}

}  // namespace blockscale
