// Where each block's scale is stored. Every layout places a scale at the sum of one function of
// its line and one of its block index, so a layout is data and kernels name none.
#pragma once

#include "kernels/format/recipe.h"

namespace blockscale {

enum class ScaleType : uint8_t { kE8M0, kE4M3, kFp32 };

// Splits an index into low, middle and high bits and gives each a stride, in scales.
struct AxisMap {
  int low_bits = 0;
  int middle_bits = 0;
  int low_stride = 0;
  int middle_stride = 0;
  int64_t high_stride = 0;
};

BS_INLINE int64_t OffsetOf(const AxisMap& axis, int64_t index) {
  const int within_tile = static_cast<int>(index & ((1 << (axis.low_bits + axis.middle_bits)) - 1));
  const int tile_offset = (within_tile & ((1 << axis.low_bits) - 1)) * axis.low_stride +
                          (within_tile >> axis.low_bits) * axis.middle_stride;
  return tile_offset + (index >> (axis.low_bits + axis.middle_bits)) * axis.high_stride;
}

struct ScaleMap {
  AxisMap row;
  AxisMap column;
  // 2^line_shift lines share one stored row. It is 0 where a square block's scale is repeated.
  int line_shift = 0;
  ScaleType type = ScaleType::kE8M0;
  bool exponent_only = false;  // The rule gives fp32 powers of two, and they are stored as E8M0.
};

BS_INLINE constexpr int64_t SizeOf(ScaleType type) { return type == ScaleType::kFp32 ? 4 : 1; }

// In scales, from the start of the buffer.
BS_INLINE int64_t ScaleIndex(const ScaleMap& map, int64_t line, int64_t block) {
  return OffsetOf(map.row, line >> map.line_shift) + OffsetOf(map.column, block);
}

// Whether `line` is the one that writes its stored row.
BS_INLINE bool OwnsScaleRow(const ScaleMap& map, int64_t line) {
  return (line & ((1 << map.line_shift) - 1)) == 0;
}

// `stored` is a BlockScale::stored, here and from LoadScale.
BS_INLINE void StoreScale(const ScaleMap& map, uint8_t* scales, int64_t index, uint32_t stored) {
  if (map.type == ScaleType::kFp32) {
    StoreAt<uint32_t>(scales, index, stored);
  } else {
    scales[index] = static_cast<uint8_t>(map.exponent_only ? stored >> 23 : stored);
  }
}

BS_INLINE uint32_t LoadScale(const ScaleMap& map, const uint8_t* scales, int64_t index) {
  if (map.type == ScaleType::kFp32) return LoadAt<uint32_t>(scales, index);
  return map.exponent_only ? BitsOf(DecodeE8M0(scales[index])) : scales[index];
}

BS_INLINE float DecodeScale(Format format, uint32_t stored) {
  if (format == Format::kFp8Block) return FloatOf(stored);
  return format == Format::kNvfp4 ? Decode(SpecOf(Element::kE4M3), stored) : DecodeE8M0(stored);
}

}  // namespace blockscale
