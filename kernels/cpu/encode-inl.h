// Packs to codes, rounded to nearest even: Encode of element.h for values that are not NaN.
#if defined(BLOCKSCALE_CPU_ENCODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BLOCKSCALE_CPU_ENCODE_INL_H_
#undef BLOCKSCALE_CPU_ENCODE_INL_H_
#else
#define BLOCKSCALE_CPU_ENCODE_INL_H_
#endif

#include "kernels/cpu/vectors-inl.h"
#include "kernels/format/scale_rule.h"

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {
#if BS_CPU_HAS_VECTORS

// The choices that an encoding loop is compiled for.
enum class Encoding : uint8_t { kFp8, kFp8UnsignedZero, kFp4, kFp4Divided };

template <typename Visitor>
HWY_INLINE auto WithEncoding(const Recipe& recipe, const Visitor& visit) {
  using enum Encoding;
  if (RuleDivides(recipe.scale_rule)) return visit(std::integral_constant<Encoding, kFp4Divided>{});
  if (recipe.element == Element::kE2M1) return visit(std::integral_constant<Encoding, kFp4>{});
  if (SpecOf(recipe.element).unsigned_zero) {
    return visit(std::integral_constant<Encoding, kFp8UnsignedZero>{});
  }
  return visit(std::integral_constant<Encoding, kFp8>{});
}

template <Encoding kEncoding>
class PackEncoder {
 public:
  static constexpr bool kFp4 = kEncoding >= Encoding::kFp4;

  explicit HWY_INLINE PackEncoder(const ElementSpec& spec)
      : max_(hn::Set(kF32, spec.max)),
        smallest_normal_(SetWords((128 - spec.bias) << 23)),
        anchor_(AsFloats(SetWords((150 - spec.mantissa_bits) << 23))),
        exponent_weight_(hn::Set(kU16, 1 << (9 + spec.mantissa_bits))),
        first_code_(SetShorts((151 - spec.mantissa_bits - spec.bias) << spec.mantissa_bits)) {}

  // One code in each 16-bit lane.
  HWY_INLINE Shorts Codes(const InputPack& pack, FloatPack factors) const {
    const FloatPack rounded{Round(pack.magnitudes.even, factors.even),
                            Round(pack.magnitudes.odd, factors.odd)};
    const Shorts exponents = AsShorts(hn::MulHigh(hn::BitCast(kU16, HighHalves(rounded)), exponent_weight_));
    const Shorts codes = hn::Sub(hn::Add(LowHalves(rounded), exponents), first_code_);
    Shorts signs = hn::And(hn::ShiftRight<15>(pack.signs), SetShorts(kFp4 ? 0x8 : 0x80));
    if constexpr (kEncoding == Encoding::kFp8UnsignedZero) {
      signs = hn::IfThenZeroElse(hn::Eq(codes, hn::Zero(kI16)), signs);
    }
    return hn::Or(codes, signs);
  }

 private:
  // RoundToCode's sum. Its low half counts steps within the binade, and its high half is the
  // anchor's exponent, so both halves can be finished in 16-bit lanes.
  HWY_INLINE Floats Round(Floats magnitudes, Floats factors) const {
    const Floats scaled = kEncoding == Encoding::kFp4Divided ? hn::Div(magnitudes, factors)
                                                             : hn::Mul(magnitudes, factors);
    const Floats clamped = hn::Min(scaled, max_);
    const Words binade = hn::Max(hn::And(AsWords(clamped), SetWords(kInfinityBits)), smallest_normal_);
    return hn::MulAdd(AsFloats(binade), anchor_, clamped);  // The product is exact.
  }

  Floats max_;
  Words smallest_normal_;
  Floats anchor_;
  hn::Vec<decltype(kU16)> exponent_weight_;  // Shifts an exponent field down to a code's.
  Shorts first_code_;
};

// Writes pack `index` of a line.
template <bool kFp4>
HWY_INLINE void StorePack(Shorts codes, uint8_t* line, int64_t index) {
  if constexpr (kFp4) {
    const Words pairs = hn::Or(AsWords(codes), hn::ShiftRight<12>(AsWords(codes)));
    hn::StoreU(hn::TruncateTo(kPackNibbles, hn::BitCast(kU32, pairs)), kPackNibbles,
               line + index * (kPack / 2));
  } else {
    hn::StoreU(hn::DemoteTo(kPackBytes, codes), kPackBytes, line + index * kPack);
  }
}

#endif  // BS_CPU_HAS_VECTORS
}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
