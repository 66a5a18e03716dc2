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
    const Shorts exponents =
        AsShorts(hn::MulHigh(hn::BitCast(kU16, HighHalves(rounded)), exponent_weight_));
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
    const Words binade =
        hn::Max(hn::And(AsWords(clamped), SetWords(kInfinityBits)), smallest_normal_);
    return hn::MulAdd(AsFloats(binade), anchor_, clamped);  // The product is exact.
  }

  Floats max_;
  Words smallest_normal_;
  Floats anchor_;
  hn::Vec<decltype(kU16)> exponent_weight_;  // Shifts an exponent field down to a code's.
  Shorts first_code_;
};

// Sets the 16-bit offset of each block from its bf16 magnitudes to the element's exponent range,
// in both halves of an entry. Returns false if a block is so small that bf16's subnormals count.
inline bool FindExponentOffsets(const ElementSpec& spec, const float* HWY_RESTRICT amax,
                                const float* HWY_RESTRICT factors, int64_t count,
                                int32_t* HWY_RESTRICT offsets) {
  const int32_t rebias = (254 - spec.bias) << 7;
  const int32_t limit = -(spec.mantissa_bits + 1) * 128;
  int32_t largest = limit;
  for (int64_t i = 0; i < count; ++i) {
    // 2^-127 is the one subnormal factor, and its exponent field is right too.
    const int32_t shift = static_cast<int32_t>((BitsOf(factors[i]) >> 16) & 0x7F80) - rebias;
    const int32_t offset = BitsOf(amax[i]) == 0 ? limit : shift;
    largest = Larger(largest, offset);
    offsets[i] = static_cast<int32_t>((offset & 0xFFFFU) * 0x10001U);
  }
  return largest == limit;
}

// A power-of-two factor only moves a bf16's exponent, so the whole cast fits in 16-bit lanes.
template <bool kFp4>
class ExponentEncoder {
 public:
  explicit HWY_INLINE ExponentEncoder(const ElementSpec& spec)
      : odd_bit_(SetShorts(1 << (7 - spec.mantissa_bits))),
        half_step_(SetShorts(1 << (6 - spec.mantissa_bits))),
        code_weight_(SetShorts(1 << (9 + spec.mantissa_bits))),
        max_code_(SetShorts(spec.max_code)),
        rounds_to_zero_(SetShorts(-spec.mantissa_bits * 128)) {}

  // Returns false, for FP8 alone, if a code would be subnormal: few are, so PackEncoder takes them.
  HWY_INLINE bool Codes(Shorts bits, Shorts offsets, Shorts& codes) const {
    const Shorts moved = hn::Add(hn::And(bits, SetShorts(0x7FFF)), offsets);
    const Shorts even = hn::VecFromMask(kI16, hn::Eq(hn::And(moved, odd_bit_), hn::Zero(kI16)));
    codes =
        hn::Min(hn::MulHigh(hn::Add(hn::Add(moved, half_step_), even), code_weight_), max_code_);
    const auto nonzero = hn::Gt(moved, rounds_to_zero_);
    if constexpr (kFp4) {
      // Below 1, the codes step at 0.25 and 0.75.
      const Shorts past_second = hn::VecFromMask(kI16, hn::Gt(moved, SetShorts(63)));
      codes = hn::Max(codes, hn::Neg(hn::Add(hn::VecFromMask(kI16, nonzero), past_second)));
    } else {
      if (!hn::AllFalse(kI16, hn::And(nonzero, hn::Lt(moved, SetShorts(128))))) [[unlikely]]
        return false;
      codes = hn::Max(codes, hn::Zero(kI16));
    }
    codes = hn::OrAnd(codes, hn::ShiftRight<15>(bits), SetShorts(kFp4 ? 0x8 : 0x80));
    return true;
  }

 private:
  Shorts odd_bit_;
  Shorts half_step_;
  Shorts code_weight_;  // Shifts the bits that rounding dropped out.
  Shorts max_code_;
  Shorts rounds_to_zero_;
};

// Whether ExponentEncoder can stand in for PackEncoder, given power-of-two factors.
template <DType kDType, Encoding kEncoding>
inline constexpr bool kHasExponentEncoder =
    kDType == DType::kBf16 && (kEncoding == Encoding::kFp8 || kEncoding == Encoding::kFp4);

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
