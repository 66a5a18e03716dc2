#include "kernels/format/storage.h"

namespace blockscale {
namespace {

bool IsTransposed(const Recipe& recipe, Direction direction) {
  return direction == Direction::kColumnwise && recipe.columnwise == Columnwise::kTransposed;
}

PartStorage DataStorage(const Recipe& recipe, Direction direction, const Shape& shape) {
  const Extent bytes = DataBytesOf(recipe, direction, ExtentOf(shape));
  Shape stored = shape;
  if (!IsTransposed(recipe, direction)) {
    if (!stored.empty()) stored.back() = bytes.columns;
  } else if (recipe.format == Format::kFp8Block && shape.size() > 2) {
    // Transformer Engine keeps the leading dimensions apart for this format alone.
    stored.pop_back();
    stored.insert(stored.begin(), bytes.rows);
  } else {
    stored = {bytes.rows, bytes.columns};
  }
  return {true, "U8", stored, bytes.rows * bytes.columns, 0};
}

PartStorage ScaleStorage(const Recipe& recipe, Direction direction, Extent along) {
  const ScaleGeometry geometry = ScaleGeometryOf(recipe, direction, along.rows, along.columns);
  const int64_t size = SizeOf(geometry.map.type);
  const int64_t bytes = geometry.padded.rows * geometry.padded.columns * size;
  const char* unpacked_dtype = size == 4 ? "F32" : "U8";
  return {true, geometry.packed_in_words ? "I32" : unpacked_dtype, geometry.shape, bytes,
          bytes - geometry.grid.rows * geometry.grid.columns * size};
}

}  // namespace

Extent DataBytesOf(const Recipe& recipe, Direction direction, Extent extent) {
  const Extent stored = IsTransposed(recipe, direction) ? Along(direction, extent) : extent;
  return {stored.rows, CeilDiv(stored.columns, CodesPerByte(recipe.element))};
}

PerPart<PartStorage> StorageOf(const Recipe& recipe, const Shape& shape) {
  PerPart<PartStorage> storage;
  for (const Direction direction : kDirections) {
    if (!Has(recipe, direction)) continue;
    const Extent along = Along(direction, ExtentOf(shape));
    storage[PartOf(direction, Part::kData)] = DataStorage(recipe, direction, shape);
    storage[PartOf(direction, Part::kScales)] = ScaleStorage(recipe, direction, along);
    if (recipe.global_scale == GlobalScale::kNone) continue;
    const int64_t count = recipe.global_scale == GlobalScale::kRow ? along.rows : 1;
    storage[PartOf(direction, Part::kGlobalScale)] = {true, "F32", {count}, count * 4, 0};
  }
  return storage;
}

Plane PlaneOf(const QuantizedView& tensor, Direction direction) {
  const Recipe& recipe = tensor.recipe;
  const Extent extent = ExtentOf(tensor.shape);
  const auto [lines, length] = Along(direction, extent);
  const bool rowwise = direction == Direction::kRowwise;
  return {
      .direction = direction,
      .untransposed = !rowwise && !IsTransposed(recipe, direction),
      .lines = lines,
      .length = length,
      .pitch = rowwise && tensor.data_pitch != 0 ? tensor.data_pitch
                                                 : DataBytesOf(recipe, direction, extent).columns,
      .data = tensor.parts[PartOf(direction, Part::kData)],
      .scales = tensor.parts[PartOf(direction, Part::kScales)],
      .global_scale = reinterpret_cast<float*>(tensor.parts[PartOf(direction, Part::kGlobalScale)]),
      .map = ScaleGeometryOf(recipe, direction, lines, length).map,
  };
}

}  // namespace blockscale
