// Whatever the band size, the client's results are those of the whole tensor at once.
#include <cmath>

#include "kernels/self_test.h"
#include "tests/server/test_server.h"

namespace blockscale {
namespace {

class Bands : public testing::Test {
 protected:
  Client AnyClient(Random& random) const {
    return server_.NewClient(int64_t{2000} << (random() % 8));
  }

  TestServer server_;
};

TEST_F(Bands, QuantizeDequantizeAndRelayoutEqualTheReference) {
  int64_t rpcs = 0;
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    Random random(seed);
    const Recipe recipe = RandomRecipe(random);
    const HostTensor input = RandomInput(
        random, recipe, RandomShape(random, seed % 2 == 0 ? Extent{600, 200} : Extent{140, 1100}));
    SCOPED_TRACE(absl::StrCat("seed ", seed, ": ", Describe(recipe, input)));
    const Client client = AnyClient(random);
    const auto expected = Reference().Quantize(input, recipe);
    OwnedTensor output{TensorSpec::Quantized(recipe, input.shape),
                       HostQuantized::Filled(recipe, input.shape, 0x7F).parts};
    ErrorStats stats;
    const absl::Status status =
        client.Quantize(RefOf(input), recipe, output.Buffers(), {.statistics = &stats});
    ASSERT_EQ(status.code(), expected.status().code()) << status;
    if (!status.ok()) continue;
    ASSERT_TRUE(Same(ToHost(output.Ref()), *expected));
    const ErrorStats whole_stats =
        Must(Reference().Measure(input, *expected, FirstDirection(recipe)));
    EXPECT_EQ(std::tie(stats.saturated, stats.underflowed, stats.largest_error),
              std::tie(whole_stats.saturated, whole_stats.underflowed, whole_stats.largest_error));

    for (const Direction direction : kDirections) {
      if (!Has(recipe, direction)) continue;
      const HostTensor values =
          Must(Reference().Dequantize(*expected, AnyOf<DType>(random), direction));
      Bytes bytes(values.bytes.size(), 0x7F);
      Must(client.Dequantize(output.Ref(), values.dtype, bytes, direction));
      EXPECT_TRUE(Same(bytes, values.bytes));
    }

    const ScaleLayout layout = LayoutsOf(recipe.format)[random() % 2];
    const HostQuantized moved = Must(Reference().Relayout(*expected, layout));
    OwnedTensor converted = OwnedTensor::Zeros(RefOf(moved).spec);
    Must(client.Relayout(output.Ref(), layout, converted.Buffers()));
    EXPECT_TRUE(Same(ToHost(converted.Ref()), moved));
    rpcs += client.usage().rpcs;
  }
  EXPECT_GT(rpcs, 300 * 10) << "the cases were hardly cut";
}

TEST_F(Bands, GemmIsCutInEveryDimension) {
  for (int seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Random random(seed);
    const int64_t depth = seed == 0 ? 2880 : Below(random, 900);
    const auto operand = [&] {
      Recipe recipe = RandomRecipe(random);
      recipe.rowwise = true;
      return Must(Reference().Quantize(Normal({Below(random, 200), depth}), recipe));
    };
    const HostQuantized a = operand();
    const HostQuantized b = operand();
    const HostTensor expected = Must(Reference().Gemm(a, b, DType::kFp32));
    HostTensor actual = Constant(expected.shape, NAN, DType::kFp32);
    Must(AnyClient(random).Gemm(RefOf(a), RefOf(b), DType::kFp32, actual.bytes));
    EXPECT_LT(RelativeError(actual, expected), 1e-5) << "seed " << seed;
  }
}

TEST_F(Bands, DefaultBandsFitGrpcsDefaultLimitAtAnyShape) {
  TestServer strict({.max_message_bytes = 4 << 20});
  const Recipe recipe =
      RecipeOf("format=nvfp4 columnwise=transposed scale-layout=swizzled global-scale=row");
  for (const Shape& shape : {Shape{1, 2'000'000}, Shape{2'000'000, 1}, Shape{1500, 1500}}) {
    OwnedTensor output = OwnedTensor::Zeros(TensorSpec::Quantized(recipe, shape));
    EXPECT_EQ(strict.NewClient().Quantize(RefOf(Constant(shape, 1, DType::kFp32)), recipe,
                                          output.Buffers()),
              absl::OkStatus());
  }
}

TEST_F(Bands, ANanIsPlacedInTheWholeTensor) {
  HostTensor input = Normal({4, 50, 700});
  input.Set(171, 650, NAN);
  for (const char* text : {"format=mxfp8", "format=nvfp4"}) {
    OwnedTensor output = OwnedTensor::Zeros(TensorSpec::Quantized(RecipeOf(text), input.shape));
    EXPECT_THAT(server_.NewClient(1000).Quantize(RefOf(input), RecipeOf(text), output.Buffers()),
                RefusedFor("NaN at [3,21,650]"));
  }
}

TEST_F(Bands, AWrongBufferIsRefusedBeforeAnythingIsSent) {
  const Client client = server_.NewClient();
  Bytes short_data(31);
  EXPECT_THAT(client.Quantize(RefOf(Constant({1, 32}, 1)), RecipeOf("format=mxfp8"), {short_data}),
              RefusedFor("output: data has 31 bytes"));
  EXPECT_EQ(client.usage().rpcs, 1);
}

}  // namespace
}  // namespace blockscale
