// The CPU GEMM: each thread widens panels of both operands to fp32 and multiplies them in
// registers.
#include "hwy/aligned_allocator.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm.cc"
#include "hwy/foreach_target.h"  // Compiles the rest of this file once for each target.

#include "kernels/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {
namespace {

// The accumulators of one step, which with B's vectors fill the register file.
constexpr int64_t kStepRows = 6;
constexpr int64_t kStepVectors = kFloatLanes >= 16 ? 4 : 2;
constexpr int64_t kStepColumns = kStepVectors * kFloatLanes;

constexpr Extent kOutputTile{384, 256};
constexpr int64_t kDepth = 256;  // A multiple of every block length.
constexpr int64_t kPitch = kDepth + 16;

struct Panels {
  float a[kOutputTile.rows][kPitch];
  float b_rows[kStepColumns][kPitch];
  float b[kDepth][kStepColumns];
  float sums[kOutputTile.rows][kOutputTile.columns];
};

// Each panel's products are summed from zero and then added, which keeps the error of a long K
// near that of a short one.
void MultiplyStep(Panels& panels, int64_t row, int64_t column, int64_t depth) {
  Floats sums[kStepRows][kStepVectors];
  for (auto& sum_row : sums) {
    for (Floats& sum : sum_row) sum = hn::Zero(kF32);
  }
  for (int64_t k = 0; k < depth; ++k) {
    BS_UNROLL
    for (int64_t r = 0; r < kStepRows; ++r) {
      const Floats a = hn::Set(kF32, panels.a[row + r][k]);
      BS_UNROLL
      for (int64_t v = 0; v < kStepVectors; ++v) {
        sums[r][v] = hn::MulAdd(a, hn::Load(kF32, &panels.b[k][v * kFloatLanes]), sums[r][v]);
      }
    }
  }
  BS_UNROLL
  for (int64_t r = 0; r < kStepRows; ++r) {
    BS_UNROLL
    for (int64_t v = 0; v < kStepVectors; ++v) {
      float* const total = &panels.sums[row + r][column + v * kFloatLanes];
      hn::Store(hn::Add(hn::Load(kF32, total), sums[r][v]), kF32, total);
    }
  }
}

// Widens part of a plane into `rows`, and zeros the rows after it up to `padded`.
void Widen(LineDecoder<DType::kFp32>& decode, const Tile& part, int64_t padded,
           float (*rows)[kPitch]) {
  for (int64_t i = 0; i < part.rows; ++i) {
    decode(part.row + i, part.column, part.columns, reinterpret_cast<uint8_t*>(rows[i]));
  }
  for (int64_t i = part.rows; i < padded; ++i) std::fill_n(rows[i], part.columns, 0.0F);
}

void MultiplyTile(const Stream& stream, const GemmArgs& args, const Tile& tile, Panels& panels) {
  LineDecoder<DType::kFp32> decode_a(args.a.recipe, args.a.plane);
  LineDecoder<DType::kFp32> decode_b(args.b.recipe, args.b.plane);
  const int64_t rows = RoundUp(tile.rows, kStepRows);
  for (int64_t row = 0; row < rows; ++row) std::ranges::fill(panels.sums[row], 0.0F);
  for (int64_t first = 0; first < args.a.plane.length && !stream.cancelled(); first += kDepth) {
    const int64_t depth = Smaller(kDepth, args.a.plane.length - first);
    Widen(decode_a, {tile.row, first, tile.rows, depth}, rows, panels.a);
    for (int64_t column = 0; column < tile.columns; column += kStepColumns) {
      const int64_t lines = Smaller(kStepColumns, tile.columns - column);
      Widen(decode_b, {tile.column + column, first, lines, depth}, kStepColumns, panels.b_rows);
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t i = 0; i < kStepColumns; ++i) panels.b[k][i] = panels.b_rows[i][k];
      }
      for (int64_t row = 0; row < rows; row += kStepRows) MultiplyStep(panels, row, column, depth);
    }
  }
  const MatrixView output = args.output;
  WithDType(output.dtype, [&](auto dtype) HWY_ATTR {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t start = (tile.row + row) * output.row_stride + tile.column;
      for (int64_t i = 0; i < tile.columns; ++i) {
        StoreValue(dtype, output.data, start + i, panels.sums[row][i]);
      }
    }
  });
}

}  // namespace

absl::Status Gemm(Stream& stream, const GemmArgs& args) {
  const auto multiply_tile = [&](const Tile& tile, const Tile&) HWY_ATTR {
    thread_local const auto panels = hwy::MakeUniqueAligned<Panels>();
    MultiplyTile(stream, args, tile, *panels);
  };
  return ForEachTile(stream, {args.output.rows, args.output.columns}, kOutputTile,
                     TileOrder::kAcrossFirst, multiply_tile);
}

}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace blockscale::cpu {

HWY_EXPORT(Gemm);

void AddGemmKernels(Backend& backend) {
  AddForEachTarget<GemmArgs>(backend, HWY_DISPATCH_TABLE(Gemm));
}

}  // namespace blockscale::cpu
#endif
