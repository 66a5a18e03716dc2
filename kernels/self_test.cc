#include "kernels/self_test.h"

#include <cmath>

#include "kernels/reference/reference_backend.h"
#include "kernels/samples.h"

namespace blockscale {
namespace {

struct Case {
  const char* recipe;
  DType dtype;
  Extent extent;
};

// Aligned and ragged shapes, over each element, rule family, layout, direction and dtype.
constexpr Case kCases[] = {
    {"format=mxfp8 scale-layout=swizzled", DType::kBf16, {9, 576}},
    {"format=mxfp8 element=e5m2 columnwise=untransposed", DType::kFp16, {33, 80}},
    {"format=mxfp4 scale-layout=aiter", DType::kBf16, {9, 320}},
    {"format=mxfp4 like=deepgemm", DType::kFp32, {5, 77}},
    {"format=fp8-block scale-layout=hopper", DType::kFp32, {5, 272}},
    {"format=fp8-block block=128x128 like=torchao columnwise=transposed", DType::kBf16, {130, 32}},
    {"format=fp8-block element=e4m3fnuz like=deepgemm", DType::kFp16, {5, 133}},
    {"format=nvfp4 columnwise=transposed", DType::kBf16, {32, 96}},
    {"format=nvfp4 like=modelopt", DType::kFp16, {7, 144}},
    {"format=nvfp4 columnwise=transposed rht=true stochastic-seed=1", DType::kBf16, {32, 48}},
    {"format=nvfp4 block=16x16 four-over-six=mse", DType::kBf16, {20, 48}},
};

class Tester {
 public:
  explicit Tester(Backend& backend) : backend_(backend) {}

  // Runs `operation` with each kernel of Args that takes it, and judges the result by `agrees`.
  template <typename Args, typename Operation, typename Agrees>
  void Check(const char* name, const char* recipe, const Operation& operation,
             const Agrees& agrees) {
    const auto expected = operation(HostOperations(*reference_));
    bool served = false;
    for (Kernel<Args>& kernel : backend_.kernels<Args>()) {
      const auto actual = operation(HostOperations(backend_, kernel.name));
      if (absl::IsUnimplemented(actual.status())) continue;
      if (actual.ok() && expected.ok() && agrees(*actual, *expected)) {
        served = true;
        continue;
      }
      kernel.dropped = true;
      report.dropped.push_back(
          absl::StrCat(name, " ", kernel.name, ": ",
                       actual.ok() ? "disagrees with the reference" : actual.status().message(),
                       " on ", recipe));
    }
    if (served) return;
    report.status.Update(
        absl::InternalError(absl::StrCat("no ", name, " kernel passed the self-test on ", recipe)));
  }

  HostQuantized Quantized(const HostTensor& input, const char* recipe) const {
    return HostOperations(*reference_).Quantize(input, RecipeOf(recipe)).value();
  }

  SelfTestReport report;

 private:
  Backend& backend_;
  std::unique_ptr<Backend> reference_ = NewReferenceBackend();
};

bool SameStats(const ErrorStats& a, const ErrorStats& b) {
  return a.saturated == b.saturated && a.underflowed == b.underflowed &&
         a.largest_error == b.largest_error &&
         std::abs(a.error_energy - b.error_energy) <= 1e-9 * b.error_energy;
}

}  // namespace

SelfTestReport SelfTest(Backend& backend) {
  Tester tester(backend);
  Random random(1);
  const std::equal_to<> equal;
  for (const Case& test : kCases) {
    const HostTensor input =
        SampleTensor(random, test.dtype, {test.extent.rows, test.extent.columns}, Values::kVaried);
    const HostQuantized quantized = tester.Quantized(input, test.recipe);
    const Recipe& recipe = quantized.recipe;
    // Amax goes first: Quantize uses it, and must not be blamed for it.
    for (const Direction direction : kDirections) {
      if (!Has(recipe, direction)) continue;
      const AmaxScope scope =
          recipe.format == Format::kNvfp4 ? AmaxScope::kTensor : AmaxScope::kBlock;
      tester.Check<AmaxArgs>(
          "amax", test.recipe,
          [&](const HostOperations& on) { return on.Amax(input, recipe, direction, scope); },
          equal);
      tester.Check<DequantizeArgs>(
          "dequantize", test.recipe,
          [&](const HostOperations& on) { return on.Dequantize(quantized, test.dtype, direction); },
          equal);
    }
    tester.Check<QuantizeArgs>(
        "quantize", test.recipe,
        [&](const HostOperations& on) { return on.Quantize(input, recipe); }, equal);
    tester.Check<MeasureArgs>(
        "measure", test.recipe,
        [&](const HostOperations& on) { return on.Measure(input, quantized, Direction::kRowwise); },
        SameStats);
    tester.Check<MergeArgs>(
        "merge", test.recipe,
        [&](const HostOperations& on) {
          return on.Relayout(quantized, LayoutsOf(recipe.format)[1]);
        },
        equal);
  }
  return tester.report;
}

SelfTestReport SelfTestGemm(Backend& backend) {
  Tester tester(backend);
  Random random(2);
  const HostTensor left = SampleTensor(random, DType::kBf16, {19, 304}, Values::kNormal);
  const HostTensor right = SampleTensor(random, DType::kBf16, {70, 304}, Values::kNormal);
  const std::pair<const char*, const char*> pairs[] = {
      {"format=mxfp8", "format=mxfp4"},
      {"format=fp8-block", "format=fp8-block block=128x128"},
      {"format=nvfp4", "format=nvfp4 scale-layout=swizzled"}};
  for (const auto& pair : pairs) {
    const HostQuantized a = tester.Quantized(left, pair.first);
    const HostQuantized b = tester.Quantized(right, pair.second);
    tester.Check<GemmArgs>(
        "gemm", pair.second, [&](const HostOperations& on) { return on.Gemm(a, b, DType::kFp32); },
        [&](const HostTensor& actual, const HostTensor& expected) {
          return RelativeError(actual, expected) < GemmErrorBound(backend);
        });
  }
  return tester.report;
}

double RelativeError(const HostTensor& actual, const HostTensor& expected) {
  const auto [rows, columns] = ExtentOf(expected.shape);
  double error = 0;
  double norm = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const double value = expected.At(row, column);
      const double difference = actual.At(row, column) - value;
      error += difference * difference;
      norm += value * value;
    }
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

double GemmErrorBound(const Backend& backend) {
  return backend.info().shares_host_memory ? 1e-5 : 1e-3;
}

}  // namespace blockscale
