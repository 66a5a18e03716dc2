#include "kernels/format/scale_layout.h"

namespace blockscale {
namespace {

void PadTo(Extent tile, ScaleGeometry& geometry) {
  geometry.tile = tile;
  geometry.padded = {RoundUp(geometry.grid.rows, tile.rows),
                     RoundUp(geometry.grid.columns, tile.columns)};
}

void MakeDense(Extent tile, bool column_major, ScaleGeometry& geometry) {
  PadTo(tile, geometry);
  const auto [rows, columns] = geometry.padded;
  geometry.column_major = column_major;
  geometry.map.row.high_stride = column_major ? 1 : columns;
  geometry.map.column.high_stride = column_major ? rows : 1;
  geometry.shape = column_major ? std::vector{columns, rows} : std::vector{rows, columns};
}

void MakeSwizzled(ScaleGeometry& geometry) {
  PadTo({128, 4}, geometry);
  geometry.map.row = {5, 2, 16, 4, 128 * geometry.padded.columns};
  geometry.map.column = {2, 0, 1, 0, 512};
  geometry.strip = 128;
  geometry.shape = {geometry.padded.rows * geometry.padded.columns};
}

void MakeDeepGemmPacked(ScaleGeometry& geometry) {
  PadTo({4, 4}, geometry);
  geometry.map.row.high_stride = 4;
  geometry.map.column = {2, 0, 1, 0, 4 * geometry.padded.rows};
  geometry.map.exponent_only = geometry.map.type == ScaleType::kFp32;
  geometry.map.type = ScaleType::kE8M0;
  geometry.column_major = true;
  geometry.strip = 4;
  geometry.packed_in_words = true;
  geometry.shape = {geometry.padded.columns / 4, geometry.padded.rows};
}

void MakeAiter(ScaleGeometry& geometry) {
  PadTo({256, 8}, geometry);
  geometry.map.row = {4, 1, 4, 1, 32 * geometry.padded.columns};
  geometry.map.column = {2, 1, 64, 2, 256};
  geometry.strip = 32;
  geometry.shape = {geometry.padded.rows * geometry.padded.columns};
}

}  // namespace

std::vector<ScaleLayout> LayoutsOf(Format format) {
  using enum ScaleLayout;
  switch (format) {
    case Format::kMxfp8:
      return {kCompact, kSwizzled, kDeepGemmPacked};
    case Format::kMxfp4:
      return {kCompact, kSwizzled, kDeepGemmPacked, kAiter};
    case Format::kNvfp4:
      return {kCompact, kSwizzled};
    case Format::kFp8Block:
      break;
  }
  return {kCompact, kHopper, kDeepGemmPacked};
}

ScaleGeometry ScaleGeometryOf(const Recipe& recipe, Direction direction, int64_t lines,
                              int64_t length) {
  ScaleGeometry geometry;
  if (recipe.format == Format::kNvfp4) geometry.map.type = ScaleType::kE4M3;
  if (recipe.format == Format::kFp8Block) geometry.map.type = ScaleType::kFp32;
  const bool square = recipe.block == Block::k128x128;
  if (square && recipe.scale_layout != ScaleLayout::kDeepGemmPacked) geometry.map.line_shift = 7;
  geometry.grid = {CeilDiv(lines, int64_t{1} << geometry.map.line_shift),
                   CeilDiv(length, BlockLength(recipe.block))};
  switch (recipe.scale_layout) {
    case ScaleLayout::kCompact:
      MakeDense(
          {1, 1},
          direction == Direction::kColumnwise && recipe.columnwise == Columnwise::kUntransposed,
          geometry);
      break;
    case ScaleLayout::kSwizzled:
      MakeSwizzled(geometry);
      break;
    case ScaleLayout::kHopper:
      MakeDense(square ? Extent{1, 4} : Extent{4, 1}, !square, geometry);
      break;
    case ScaleLayout::kDeepGemmPacked:
      MakeDeepGemmPacked(geometry);
      break;
    case ScaleLayout::kAiter:
      MakeAiter(geometry);
      break;
  }
  return geometry;
}

}  // namespace blockscale
