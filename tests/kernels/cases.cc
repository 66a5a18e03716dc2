#include "tests/kernels/cases.h"

#include <numeric>

#include "kernels/format/band.h"

namespace blockscale {

Recipe RandomRecipe(Random& random) {
  RecipeOptions options{.format = AnyOf<Format>(random)};
  const auto maybe_set = [&]<typename T>(const char* name, std::optional<T>& field, const char*) {
    if (field || random() % 3 != 0) return;
    for (int attempt = 0; attempt < 4; ++attempt) {
      if constexpr (std::is_enum_v<T>) {
        field = AnyOf<T>(random);
      } else if constexpr (std::is_same_v<T, float>) {
        const bool epsilon = std::string(name) == "amax-epsilon";
        field = (epsilon ? std::array{0.0F, 1e-30F, 0.01F}
                         : std::array{1.0F, 256.0F, 300.0F})[random() % 3];
      } else if (random() % 2 == 0) {
        field = static_cast<T>(random());
      } else {
        return;
      }
      if (Resolve(options).ok()) return;
      field.reset();
    }
  };
  if (random() % 3 == 0) options.columnwise = Columnwise::kTransposed;
  ForEachOption(options, maybe_set);
  return Must(Resolve(options));
}

Shape RandomShape(Random& random, Extent largest) {
  const auto size = [&](int64_t limit) {
    const int64_t any = 1 + Below(random, limit);
    const int64_t choices[] = {any,         any, any / 16 * 16, any / 32 * 32, any / 128 * 128,
                               1 + any % 20};
    const int64_t choice = choices[random() % 6];
    return choice == 0 && random() % 8 != 0 ? any : choice;
  };
  const int64_t rows = size(largest.rows);
  const int64_t columns = size(largest.columns);
  const uint64_t kind = random() % 40;
  if (kind == 0) return {};
  if (kind < 3) return {columns};
  if (kind < 8) return {2, rows / 2, columns};
  if (kind < 10) return {rows / 3, 1, 3, columns};
  return {rows, columns};
}

HostTensor RandomInput(Random& random, const Recipe& recipe, const Shape& shape) {
  auto values = static_cast<Values>(random() % 3);
  if (recipe.non_finite != NonFiniteRule::kReject && random() % 3 != 0) values = Values::kNonFinite;
  const int64_t gap = std::array{0, 0, 0, 16, 3}[random() % 5];
  return SampleTensor(random, AnyOf<DType>(random), shape, values, gap);
}

namespace {

// Most pairs are of one format, which is what the tensor-core kernels take.
Recipe OperandRecipe(Random& random, std::optional<Format> format, Direction direction, bool rht) {
  for (;;) {
    const Recipe recipe = RandomRecipe(random);
    const bool transformed = recipe.rht && direction == Direction::kColumnwise;
    if (recipe.format == format.value_or(recipe.format) && Has(recipe, direction) &&
        transformed == rht)
      return recipe;
  }
}

// Lines differ in size, so that a scale taken from the wrong one shows.
HostTensor OperandValues(Random& random, DType dtype, const Shape& shape, int64_t gap = 0) {
  HostTensor tensor = SampleTensor(random, dtype, shape, Values::kNormal, gap);
  const auto [rows, columns] = ExtentOf(shape);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t row = i / columns;
    const int64_t column = i % columns;
    tensor.Set(row, column,
               std::ldexp(tensor.At(row, column),
                          static_cast<int>((row + row / 128 + column / 16 + column / 128) % 3)));
  }
  return tensor;
}

}  // namespace

HostGemm RandomGemm(Random& random) {
  HostGemm gemm;
  GemmOptions& options = gemm.options;
  const auto sometimes = [&](int one_in) { return random() % one_in == 0; };
  const bool rht = sometimes(16);
  const std::optional<Format> format = rht            ? Format::kNvfp4
                                       : sometimes(3) ? std::nullopt
                                                      : std::optional(AnyOf<Format>(random));
  if (rht || sometimes(5)) options.a_direction = Direction::kColumnwise;
  if (rht || sometimes(5)) options.b_direction = Direction::kColumnwise;
  options.dtype = sometimes(2) ? DType::kFp32 : AnyOf<DType>(random);

  const Extent limits[] = {{16, 200}, {16, 70}, {70, 70}, {300, 40}, {40, 300}};
  const Extent limit = limits[random() % std::size(limits)];
  const auto size = [&](int64_t most) { return ExtentOf(RandomShape(random, {1, most})).columns; };
  const int64_t depth = size(limit.rows == 16 && sometimes(4) ? 2500 : 420);
  const int64_t columns = size(limit.columns);
  int64_t rows = size(limit.rows);
  if (sometimes(4)) {
    options.group_rows.resize(1 + random() % 4);
    for (int64_t& count : options.group_rows) count = sometimes(4) ? 0 : size(limit.rows / 2);
    rows = std::reduce(options.group_rows.begin(), options.group_rows.end());
  }

  const auto quantized = [&](const Recipe& recipe, Direction direction, Shape shape) {
    if (direction == Direction::kColumnwise) std::ranges::reverse(shape);
    HostQuantized tensor =
        Must(Reference().Quantize(OperandValues(random, DType::kBf16, shape), recipe));
    if (!recipe.rowwise || !sometimes(4)) return tensor;
    return WithPitch(tensor, DataBytesOf(recipe, Direction::kRowwise, ExtentOf(shape)).columns +
                                 (sometimes(2) ? 16 : 3));
  };
  if (options.a_direction == Direction::kRowwise && sometimes(6)) {
    gemm.plain_a =
        OperandValues(random, AnyOf<DType>(random), {1, rows, depth}, Below(random, 2) * 8);
  } else {
    gemm.a = quantized(OperandRecipe(random, format, options.a_direction, rht), options.a_direction,
                       {rows, depth});
  }
  const Recipe b_recipe = OperandRecipe(random, format, options.b_direction, rht);
  const int64_t groups = std::ssize(options.group_rows);
  if (groups != 0 && options.b_direction == Direction::kRowwise && sometimes(2)) {
    gemm.b = {quantized(b_recipe, options.b_direction, {groups, columns, depth})};
  } else {
    for (int64_t i = 0; i < Larger<int64_t>(groups, 1); ++i)
      gemm.b.push_back(quantized(b_recipe, options.b_direction, {columns, depth}));
  }

  if (sometimes(3)) options.alpha = -0.75F;
  if (sometimes(5))
    gemm.c = SampleTensor(random, AnyOf<DType>(random), {rows, columns}, Values::kNormal,
                          Below(random, 3));
  if (gemm.c && sometimes(2)) options.beta = 2.5F;
  if (sometimes(5))
    gemm.bias = SampleTensor(random, AnyOf<DType>(random),
                             groups != 0 && sometimes(2) ? Shape{groups, columns} : Shape{columns},
                             Values::kNormal);
  if (sometimes(4)) gemm.output_gap = sometimes(2) ? 8 : 1;
  return gemm;
}

HostTensor TensorOf(DType dtype, const Shape& shape, const std::vector<float>& values) {
  HostTensor tensor = HostTensor::Zeros(dtype, shape);
  for (int64_t i = 0; i < std::ssize(values); ++i) tensor.Set(0, i, values[i]);
  return tensor;
}

HostTensor Constant(const Shape& shape, float value, DType dtype) {
  const Extent extent = ExtentOf(shape);
  return TensorOf(dtype, shape, std::vector(extent.rows * extent.columns, value));
}

HostTensor Normal(const Shape& shape, DType dtype, int64_t gap) {
  Random random(shape.back());
  return SampleTensor(random, dtype, shape, Values::kNormal, gap);
}

HostQuantized WithPitch(const HostQuantized& tensor, int64_t pitch) {
  const auto [rows, row_bytes] =
      DataBytesOf(tensor.recipe, Direction::kRowwise, ExtentOf(tensor.shape));
  HostQuantized padded = tensor;
  padded.data_pitch = pitch;
  padded.parts[Part::kData].assign(rows * pitch, 0x7F);
  Scatter({0, pitch, row_bytes, rows}, tensor.parts[Part::kData].data(),
          padded.parts[Part::kData].data());
  return padded;
}

double RelativeError(const HostTensor& actual, const HostTensor& expected) {
  const auto [rows, columns] = ExtentOf(expected.shape);
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < rows * columns; ++i) {
    const double value = expected.At(i / columns, i % columns);
    error += std::pow(actual.At(i / columns, i % columns) - value, 2);
    norm += value * value;
  }
  return std::sqrt(error / norm);
}

testing::AssertionResult Same(const Bytes& actual, const Bytes& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  if (got == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "byte " << got - actual.begin() << " is " << int{*got} << ", not " << int{*wanted};
}

testing::AssertionResult Same(const HostTensor& actual, const HostTensor& expected) {
  if (actual.dtype != expected.dtype || actual.shape != expected.shape) {
    return testing::AssertionFailure() << NameOf(actual.dtype) << ToString(actual.shape) << ", not "
                                       << NameOf(expected.dtype) << ToString(expected.shape);
  }
  return Same(actual.bytes, expected.bytes);
}

testing::AssertionResult Same(const HostQuantized& actual, const HostQuantized& expected) {
  if (actual.recipe != expected.recipe || actual.shape != expected.shape) {
    return testing::AssertionFailure()
           << ToString(actual.recipe) << ToString(actual.shape) << ", not "
           << ToString(expected.recipe) << ToString(expected.shape);
  }
  for (const Part part : kParts) {
    testing::AssertionResult same = Same(actual.parts[part], expected.parts[part]);
    if (!same) return same << " in " << NameOf(part);
  }
  return testing::AssertionSuccess();
}

std::string Describe(const Recipe& recipe, const HostTensor& input) {
  return absl::StrCat(NameOf(input.dtype), ToString(input.shape), " stride ", input.row_stride, " ",
                      ToString(recipe));
}

}  // namespace blockscale
