// Our codecs against the CUDA Toolkit's host versions of the conversion instructions.
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include "kernels/format/element.h"

namespace blockscale {
namespace {

TEST(VendorCasts, EncodeAsWeDoAndPutTheFirstValueLow) {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    for (const float value :
         {FromBf16(bits), FromFp16(bits), FloatOf((bits << 16) + 1), FloatOf((bits << 16) - 1)}) {
      if (IsNan(value)) continue;
      const float2 pair{value, 0};
      ASSERT_EQ(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3),
                Encode(SpecOf(Element::kE4M3), value))
          << value;
      ASSERT_EQ(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E5M2),
                Encode(SpecOf(Element::kE5M2), value))
          << value;
      ASSERT_EQ(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest),
                Encode(SpecOf(Element::kE2M1), value))
          << value;
    }
  }
}

TEST(VendorCasts, DecodeAsWeDo) {
  const auto expect_same = [](uint16_t theirs, Element element, uint32_t code) {
    EXPECT_EQ(ToFp16(FromFp16(theirs)), ToFp16(Decode(SpecOf(element), code))) << code;
  };
  for (uint32_t code = 0; code < 256; ++code) {
    expect_same(__nv_cvt_fp8x2_to_halfraw2(code, __NV_E4M3).x, Element::kE4M3, code);
    expect_same(__nv_cvt_fp8x2_to_halfraw2(code, __NV_E5M2).x, Element::kE5M2, code);
    expect_same(__nv_cvt_fp4x2_to_halfraw2(code, __NV_E2M1).x, Element::kE2M1, code % 16);
  }
}

}  // namespace
}  // namespace blockscale
