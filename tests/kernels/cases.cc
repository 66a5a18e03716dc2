#include "tests/kernels/cases.h"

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
