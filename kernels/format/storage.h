// What a quantized tensor is stored as. Every shape here follows from the recipe and the logical
// shape; nothing is ever inferred the other way.
#pragma once

#include <array>

#include "kernels/format/names.h"
#include "kernels/format/scale_layout.h"
#include "kernels/format/shape.h"

namespace blockscale {

enum class Part : uint8_t {
  kData,
  kScales,
  kGlobalScale,
  kColumnwiseData,
  kColumnwiseScales,
  kColumnwiseGlobalScale,
};

inline constexpr Part kParts[] = {
    Part::kData,           Part::kScales,           Part::kGlobalScale,
    Part::kColumnwiseData, Part::kColumnwiseScales, Part::kColumnwiseGlobalScale};

constexpr auto NamesOf(Part) {
  return std::array{"data",
                    "scales",
                    "global_scale",
                    "columnwise_data",
                    "columnwise_scales",
                    "columnwise_global_scale"};
}

// `kind` is kData, kScales or kGlobalScale.
constexpr Part PartOf(Direction direction, Part kind) {
  return static_cast<Part>(3 * static_cast<int>(direction) + static_cast<int>(kind));
}
constexpr Direction DirectionOf(Part part) {
  return static_cast<Direction>(static_cast<int>(part) / 3);
}
constexpr Part KindOf(Part part) { return static_cast<Part>(static_cast<int>(part) % 3); }

// One T for each value of a small enum.
template <typename Key, typename T, size_t kCount>
struct EnumArray {
  std::array<T, kCount> values{};

  T& operator[](Key key) { return values[static_cast<size_t>(key)]; }
  const T& operator[](Key key) const { return values[static_cast<size_t>(key)]; }
  bool operator==(const EnumArray&) const = default;
};

template <typename T>
using PerPart = EnumArray<Part, T, std::size(kParts)>;
template <typename T>
using PerDirection = EnumArray<Direction, T, std::size(kDirections)>;

struct PartStorage {
  bool present = false;
  const char* dtype = "";  // As safetensors names it.
  Shape shape;
  int64_t bytes = 0;
  int64_t padding_bytes = 0;  // Those of `bytes` that hold no scale. They are zero.
};

// REQUIRES: CheckShape(shape).
PerPart<PartStorage> StorageOf(const Recipe& recipe, const Shape& shape);

// {lines, length}: the extent itself rowwise, its transpose columnwise.
constexpr Extent Along(Direction direction, Extent extent) {
  return direction == Direction::kRowwise ? extent : Extent{extent.columns, extent.rows};
}

// A plane's packed data as a matrix of bytes.
Extent DataBytesOf(const Recipe& recipe, Direction direction, Extent extent);

// A quantized tensor in host or device memory.
struct QuantizedView {
  Recipe recipe;
  Shape shape;
  PerPart<uint8_t*> parts;
  int64_t data_pitch = 0;  // Bytes between rows of the rowwise data; 0 if they are packed.
};

// REQUIRES: Has(tensor.recipe, direction).
Plane PlaneOf(const QuantizedView& tensor, Direction direction);

// Rowwise if the recipe has it.
constexpr Direction FirstDirection(const Recipe& recipe) {
  return recipe.rowwise ? Direction::kRowwise : Direction::kColumnwise;
}

}  // namespace blockscale
