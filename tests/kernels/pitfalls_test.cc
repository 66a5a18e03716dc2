// Faults that users of other quantizers have met, each with its right answer, on every kernel.
#include <cmath>

#include "tests/kernels/device.h"

namespace blockscale {
namespace {

using testing::Each;

constexpr const char* kEveryFormat[] = {"format=mxfp8", "format=mxfp4", "format=nvfp4",
                                        "format=fp8-block", "format=fp8-block block=128x128"};

void ForEachQuantized(const HostTensor& input, const std::string& recipe,
                      const std::function<void(const HostQuantized&)>& check) {
  SCOPED_TRACE(recipe);
  ForEachKernel<QuantizeArgs>(
      [&](const HostOperations& on) { return on.Quantize(input, RecipeOf(recipe)); },
      [&](const auto& result) { check(Must(result)); });
}

void ExpectDecodesTo(const HostQuantized& tensor, float value) {
  ForEachKernel<DequantizeArgs>(
      [&](const HostOperations& on) { return on.Dequantize(tensor, DType::kFp32); },
      [&](const auto& result) {
        EXPECT_TRUE(Same(Must(result), Constant(tensor.shape, value, DType::kFp32)));
      });
}

TEST(Pitfall, No128RuleReachesMxfp8) {
  const HostTensor input = Normal({3, 2880});
  ForEachQuantized(input, "format=mxfp8", [&](const HostQuantized& tensor) {
    EXPECT_EQ(tensor.parts[Part::kScales].size(), 3U * 90);
    const HostOperations device(DeviceUnderTest());
    EXPECT_LT(RelativeError(Must(device.Dequantize(tensor, DType::kFp32)), input), 0.04);
  });
}

TEST(Pitfall, RankIsNotAssumedToBeTwo) {
  const char* const recipe = "format=nvfp4 columnwise=transposed";
  const HostQuantized flat = Must(Reference().Quantize(Normal({128, 128}), RecipeOf(recipe)));
  ForEachQuantized(Normal({32, 4, 128}), recipe,
                   [&](const HostQuantized& tensor) { EXPECT_EQ(tensor.parts, flat.parts); });
  const PerPart<PartStorage> storage = StorageOf(flat.recipe, {32, 4, 128});
  EXPECT_EQ(storage[Part::kData].shape, Shape({32, 4, 64}));
  EXPECT_EQ(storage[Part::kColumnwiseData].shape, Shape({128, 64}));
}

TEST(Pitfall, ZerosGiveZeroCodesAndFiniteScalesUnderEveryProfile) {
  for (const std::string format : kEveryFormat) {
    for (const char* like : NamesOf(Peer{})) {
      RecipeOptions options{.format = RecipeOf(format).format, .like = Must(ParseName<Peer>(like))};
      if (!Resolve(options).ok()) continue;
      const std::string no_epsilon = options.format == Format::kNvfp4 ? "" : " amax-epsilon=0";
      ForEachQuantized(Constant({128, 128}, 0), absl::StrCat(format, " like=", like, no_epsilon),
                       [](const HostQuantized& tensor) {
                         EXPECT_THAT(tensor.parts[Part::kData], Each(0));
                         ExpectDecodesTo(tensor, 0);  // A scale that is not finite would give NaN.
                       });
    }
  }
}

TEST(Pitfall, TheScaleCastSaturates) {
  ForEachQuantized(Constant({1, 16}, 6000), "format=nvfp4 global-scale=none",
                   [](const HostQuantized& tensor) {
                     EXPECT_EQ(tensor.parts[Part::kScales], Bytes{0x7E});
                     EXPECT_EQ(tensor.parts[Part::kData], Bytes(8, 0x77));
                     ExpectDecodesTo(tensor, 2688);
                   });
}

// HostOperations fills outputs with 0x7F first.
TEST(Pitfall, PaddingIsZeroed) {
  ForEachQuantized(Constant({1, 80}, 1), "format=nvfp4 scale-layout=swizzled",
                   [](const HostQuantized& tensor) {
                     EXPECT_EQ(tensor.parts[Part::kScales].size(), 1024U);
                     EXPECT_EQ(std::ranges::count(tensor.parts[Part::kScales], 0), 1019);
                   });
}

TEST(Pitfall, AnEmptyTensorGivesEmptyOutputs) {
  for (const char* recipe : kEveryFormat) {
    ForEachQuantized(Constant({0, 128}, 0), recipe, [](const HostQuantized& tensor) {
      EXPECT_TRUE(tensor.parts[Part::kData].empty() && tensor.parts[Part::kScales].empty());
      EXPECT_THAT(tensor.parts[Part::kGlobalScale], Each(0));
      ExpectDecodesTo(tensor, 0);
    });
  }
}

TEST(Pitfall, E8M0IsAnExponentWithASubnormalAndANan) {
  HostQuantized tensor = HostQuantized::Filled(RecipeOf("format=mxfp8"), {1, 32}, 0x38);
  for (const auto& [byte, value] : {std::pair{0, 0x1p-127F}, {120, 0x1p-7F}, {255, NAN}}) {
    tensor.parts[Part::kScales][0] = byte;
    ExpectDecodesTo(tensor, value);
  }
}

TEST(Pitfall, StridesAreHonoured) {
  for (const char* recipe : kEveryFormat) {
    const HostQuantized packed = Must(Reference().Quantize(Normal({2, 32}), RecipeOf(recipe)));
    ForEachQuantized(Normal({2, 32}, DType::kBf16, 16), recipe,
                     [&](const HostQuantized& tensor) { EXPECT_TRUE(Same(tensor, packed)); });
  }
}

TEST(Pitfall, PartialBlocksAreTaken) {
  ForEachQuantized(
      Constant({576, 256}, 1.5), "format=fp8-block block=128x128", [](const HostQuantized& tensor) {
        EXPECT_EQ(StorageOf(tensor.recipe, tensor.shape)[Part::kData].shape, Shape({576, 256}));
        EXPECT_EQ(StorageOf(tensor.recipe, tensor.shape)[Part::kScales].shape, Shape({5, 2}));
        ExpectDecodesTo(tensor, 1.5);
      });
}

TEST(Pitfall, AnOddFp4RowEndsInAZeroNibbleEvenWhenPoisoned) {
  ForEachQuantized(TensorOf(DType::kBf16, {1, 3}, {1, NAN, 1}), "format=mxfp4 non-finite=propagate",
                   [](const HostQuantized& tensor) {
                     EXPECT_EQ(tensor.parts[Part::kData], Bytes({0x77, 0x07}));
                     EXPECT_EQ(tensor.parts[Part::kScales], Bytes{255});
                   });
}

TEST(Pitfall, AHugeNvfp4TensorDecodesToFiniteValues) {
  ForEachQuantized(Constant({1, 16}, 0x1.5p126F), "format=nvfp4", [](const HostQuantized& tensor) {
    EXPECT_TRUE(Same(Must(HostOperations(DeviceUnderTest()).Dequantize(tensor, DType::kBf16)),
                     Constant({1, 16}, 0x1.5p126F)));
  });
}

// Needs 7 GB, so it is a test of its own to the test runner.
TEST(Large, OffsetsPast32BitsReachTheLastRow) {
  constexpr int64_t kRows = 65537;
  constexpr int64_t kColumns = 32768;
  const HostTensor row = Normal({1, kColumns});
  HostTensor input = HostTensor::Zeros(DType::kBf16, {kRows, kColumns});
  std::ranges::copy(row.bytes, input.bytes.end() - std::ssize(row.bytes));
  const HostQuantized alone = Must(Reference().Quantize(row, RecipeOf("format=mxfp8")));
  ForEachQuantized(input, "format=mxfp8", [&](const HostQuantized& tensor) {
    for (const Part part : {Part::kData, Part::kScales}) {
      const Bytes& all = tensor.parts[part];
      EXPECT_TRUE(Same({all.end() - std::ssize(alone.parts[part]), all.end()}, alone.parts[part]));
    }
  });
}

}  // namespace
}  // namespace blockscale
