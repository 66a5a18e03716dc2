// The codecs, over every code and every 16-bit input, against definitions written another way.
#include <cmath>

#include "kernels/format/rounding.h"
#include "tests/kernels/cases.h"

namespace blockscale {
namespace {

// The finite, non-negative values of a float format, in code order.
std::vector<double> ValuesOf(int mantissa_bits, int bias, uint32_t max_code) {
  std::vector<double> values;
  for (uint32_t code = 0; code <= max_code; ++code) {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                   : std::ldexp(1 + fraction, exponent - bias));
  }
  return values;
}

uint32_t NearestCode(const std::vector<double>& values, double magnitude, bool ties_to_even) {
  const auto above =
      static_cast<uint32_t>(std::ranges::lower_bound(values, magnitude) - values.begin());
  if (above == 0 || above == values.size()) return Smaller<uint32_t>(above, values.size() - 1);
  const double middle = (values[above - 1] + values[above]) / 2;
  const bool up = magnitude > middle || (magnitude == middle && ties_to_even && above % 2 == 0);
  return up ? above : above - 1;
}

// Each 16-bit value, and the floats next to it on both sides.
std::vector<float> AllInputs() {
  std::vector<float> inputs;
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    for (const float value : {FromBf16(bits), FromFp16(bits)}) {
      inputs.insert(inputs.end(),
                    {value, std::nextafter(value, 0.0F), std::nextafter(value, 2 * value)});
    }
  }
  return inputs;
}

struct Definition {
  Element element;
  int mantissa_bits;
  int bias;
  double max;
  std::vector<uint32_t> nan_codes;
};

class Codec : public testing::TestWithParam<Definition> {
 protected:
  const ElementSpec spec_ = SpecOf(GetParam().element);
  const std::vector<double> values_ =
      ValuesOf(GetParam().mantissa_bits, GetParam().bias, spec_.max_code);
};

TEST_P(Codec, DecodesEveryCode) {
  EXPECT_EQ(values_.back(), GetParam().max);
  EXPECT_EQ(spec_.max, GetParam().max);
  EXPECT_EQ(spec_.max_exponent, std::ilogb(GetParam().max));
  for (uint32_t code = 0; code < 2 * spec_.sign_bit; ++code) {
    const float value = Decode(spec_, code);
    if (std::ranges::count(GetParam().nan_codes, code) != 0) {
      EXPECT_TRUE(std::isnan(value)) << code;
      continue;
    }
    const uint32_t magnitude = code % spec_.sign_bit;
    EXPECT_EQ(std::abs(value), magnitude < values_.size() ? values_[magnitude] : INFINITY) << code;
    EXPECT_EQ(std::signbit(value), code >= spec_.sign_bit) << code;
  }
}

TEST_P(Codec, EncodesEvery16BitInputToTheNearestCode) {
  for (const float input : AllInputs()) {
    for (const bool to_even : {true, false}) {
      uint32_t expected = spec_.nan_code;
      if (!std::isnan(input)) {
        expected = NearestCode(values_, std::abs(input), to_even);
        if (std::signbit(input) && (expected != 0 || !spec_.unsigned_zero))
          expected += spec_.sign_bit;
      }
      ASSERT_EQ(to_even ? Encode(spec_, input) : EncodeWithThreshold(spec_, input, 0.5F), expected)
          << input;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Elements, Codec,
    testing::Values(Definition{Element::kE4M3, 3, 7, 448, {0x7F, 0xFF}},
                    Definition{Element::kE5M2, 2, 15, 57344, {0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF}},
                    Definition{Element::kE4M3Fnuz, 3, 8, 240, {0x80}},
                    Definition{Element::kE5M2Fnuz, 2, 16, 57344, {0x80}},
                    Definition{Element::kE2M1, 1, 1, 6, {}}),
    [](const auto& instance) { return std::string(NameOf(instance.param.element)); });

// The table runs one past the largest value, so that what rounds up to it becomes Inf.
void ExpectNarrowsToNearest(DType dtype, int mantissa_bits, int bias, uint32_t infinity) {
  const std::vector<double> values = ValuesOf(mantissa_bits, bias, infinity);
  const auto narrow = [&](float value) {
    return dtype == DType::kBf16 ? ToBf16(value) : ToFp16(value);
  };
  for (uint32_t code = 0; code < infinity; ++code) {
    ASSERT_EQ(dtype == DType::kBf16 ? FromBf16(code) : FromFp16(code), values[code]);
    const auto middle = static_cast<float>((values[code] + values[code + 1]) / 2);
    for (const float input : {static_cast<float>(values[code]), std::nextafter(middle, 0.0F),
                              middle, std::nextafter(middle, INFINITY)}) {
      ASSERT_EQ(narrow(input), NearestCode(values, input, true)) << input;
      ASSERT_EQ(narrow(-input), narrow(input) + 0x8000) << input;
    }
  }
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_EQ(narrow(-NAN), dtype == DType::kBf16 ? kBf16Nan : kFp16Nan);
}

TEST(DTypes, Bf16) { ExpectNarrowsToNearest(DType::kBf16, 7, 127, 0x7F80); }
TEST(DTypes, Fp16) { ExpectNarrowsToNearest(DType::kFp16, 10, 15, 0x7C00); }

TEST(E8M0, DecodesEveryByte) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(DecodeE8M0(byte), std::ldexp(1.0, byte - 127));
  EXPECT_TRUE(std::isnan(DecodeE8M0(255)));
}

TEST(StochasticRounding, NeverMovesAValueThatHasACode) {
  const ElementSpec spec = SpecOf(Element::kE4M3);
  for (uint32_t code = 0; code <= spec.max_code; ++code) {
    for (const float threshold : {0.0F, 0x1.fffffep-1F}) {
      EXPECT_EQ(EncodeWithThreshold(spec, Decode(spec, code), threshold), code);
    }
  }
}

}  // namespace
}  // namespace blockscale
