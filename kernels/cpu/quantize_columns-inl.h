// The vector path for columnwise output. It walks a tile by rows, each lane keeping to one column,
// just after the rowwise pass has brought the tile into L2.
#if defined(BLOCKSCALE_CPU_QUANTIZE_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef BLOCKSCALE_CPU_QUANTIZE_COLUMNS_INL_H_
#undef BLOCKSCALE_CPU_QUANTIZE_COLUMNS_INL_H_
#else
#define BLOCKSCALE_CPU_QUANTIZE_COLUMNS_INL_H_
#endif

#include "kernels/cpu/encode-inl.h"
#include "kernels/cpu/scales-inl.h"
#include "kernels/cpu/tiles.h"
#include "kernels/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {

// For recipes with columnwise output or square blocks. In bf16 it is half of a 1 MiB L2.
inline constexpr Extent kSquareTile{128, 2048};

#if BS_CPU_HAS_VECTORS

template <DType kDType>
class ColumnQuantizer {
 public:
  explicit ColumnQuantizer(const QuantizeArgs& args)
      : recipe_(args.recipe),
        input_(args.input),
        plane_(args.columnwise.plane),
        bypass_cache_(BypassesCache(input_.rows * input_.columns / CodesPerByte(recipe_.element))),
        context_(MakeScaleContext(recipe_, kDType, GlobalScaleAt(recipe_, plane_, 0))) {}

  // Returns false, with the tile unfinished, if it needs QuantizePanels.
  bool Quantize(const Tile& tile, const Tile& next) {
    const int64_t length = BlockLength(recipe_.block);
    for (int64_t row = 0; row < tile.rows; row += length) {
      const Tile strip{tile.row + row, tile.column, Smaller(length, tile.rows - row), tile.columns};
      FindMaxima(strip);
      PoolMaxima(amax_, tile.columns, BlockLines(recipe_.block));
      const int64_t padded = RoundUp(tile.columns, kPair);
      if (!ScaleBlocks(recipe_.scale_rule, context_, amax_, padded, stored_, factors_))
        return false;
      StoreAcrossLines(plane_, tile.column, strip.row / length, tile.columns, stored_);
      has_offsets_ = kDType == DType::kBf16 && recipe_.pow2_scales &&
                     FindExponentOffsets(context_.element, amax_, factors_, padded, offsets_);
      for (int64_t i = 0; has_offsets_ && i < padded; ++i) {
        short_offsets_[i] = static_cast<int16_t>(offsets_[i]);
      }
      for (int64_t i = 0; i < padded; i += kPack) {
        pack_factors_[i / kPack] =
            Deinterleave(hn::Load(kF32, factors_ + i), hn::Load(kF32, factors_ + i + kFloatLanes));
      }
      const uint8_t* upcoming = Ahead(At(next.row, next.column), row * RowBytes());
      WithEncoding(recipe_,
                   [&](auto encoding) HWY_ATTR { Encode<encoding>(strip, row, upcoming); });
    }
    if (plane_.untransposed) return true;
    const int64_t per_byte = CodesPerByte(recipe_.element);
    transposer_.Write(CeilDiv(tile.rows, per_byte), tile.columns,
                      plane_.data + tile.column * plane_.pitch + tile.row / per_byte, plane_.pitch,
                      bypass_cache_);
    return true;
  }

 private:
  static constexpr int64_t kColumns = kSquareTile.columns;
  static constexpr int64_t kSize = SizeOf(kDType);

  int64_t RowBytes() const { return input_.row_stride * kSize; }
  const uint8_t* At(int64_t row, int64_t column) const {
    return input_.data + row * RowBytes() + column * kSize;
  }

  // A row of the strip, readable in whole pairs: a ragged or missing one is padded with zeros.
  const uint8_t* PaddedRow(const Tile& strip, int64_t row, int slot) {
    const uint8_t* source = At(strip.row + Smaller(row, strip.rows - 1), strip.column);
    if (row < strip.rows && strip.columns % kPair == 0) return source;
    const int64_t bytes = row < strip.rows ? strip.columns * kSize : 0;
    std::copy_n(source, bytes, padded_rows_[slot]);
    std::fill_n(padded_rows_[slot] + bytes, RoundUp(strip.columns, kPair) * kSize - bytes, 0);
    return padded_rows_[slot];
  }

  // Zero past the last column, up to a whole pair.
  void FindMaxima(const Tile& strip) {
    using Bits = MagnitudeBitsOf<kDType>;
    using Lane = std::conditional_t<Bits::kWide, uint32_t, uint16_t>;
    const int64_t padded = RoundUp(strip.columns, kPair);
    Words maxima[kColumns / Bits::kPerVector];
    std::fill_n(maxima, padded / Bits::kPerVector, hn::Zero(kI32));
    for (int64_t row = 0; row < strip.rows; row += 2) {
      const uint8_t* const upper = PaddedRow(strip, row, 0);
      const uint8_t* const lower = PaddedRow(strip, row + 1, 1);
      for (int64_t i = 0; i < padded / Bits::kPerVector; ++i) {
        const Words pair =
            Bits::Max(Bits::Load(upper + i * kVectorBytes), Bits::Load(lower + i * kVectorBytes));
        maxima[i] = Bits::Max(maxima[i], pair);
      }
    }
    const auto* lanes = reinterpret_cast<const uint8_t*>(maxima);
    for (int64_t i = 0; i < padded; ++i) amax_[i] = Bits::ToFloat(LoadAt<Lane>(lanes, i));
  }

  // `tile_row` is where the strip begins in its tile.
  template <Encoding kEncoding>
  HWY_NOINLINE void Encode(const Tile& strip, int64_t tile_row, const uint8_t* upcoming) {
    constexpr bool kFp4 = IsFp4(kEncoding);
    constexpr int64_t kBytes = kPair * kSize;
    const FloatEncoder<kDType, kEncoding> floats(context_.element);
    const auto by_floats = [&](const uint8_t* row, int64_t i) BS_INLINE_LAMBDA {
      return floats.Codes(row + i * kBytes, pack_factors_[2 * i], pack_factors_[2 * i + 1]);
    };
    if constexpr (kHasExponentEncoder<kDType, kEncoding>) {
      const ExponentEncoder<kEncoding> exponents(context_.element);
      const auto by_exponents = [&](const uint8_t* row, int64_t i) BS_INLINE_LAMBDA {
        const int16_t* const offsets = short_offsets_ + i * kPair;
        Octets codes;
        const bool done = exponents.Codes(row + i * kBytes, hn::Load(kI16, offsets),
                                          hn::Load(kI16, offsets + kPack), codes);
        return done ? codes : by_floats(row, i);
      };
      if (has_offsets_) return EncodeRows<kFp4>(strip, tile_row, upcoming, by_exponents);
    }
    EncodeRows<kFp4>(strip, tile_row, upcoming, by_floats);
  }

  // Two rows make one row of FP4 bytes.
  template <bool kFp4, typename CodesOf>
  HWY_INLINE void EncodeRows(const Tile& strip, int64_t tile_row, const uint8_t* upcoming,
                             const CodesOf& codes_of) {
    constexpr int64_t kBytes = kPair * kSize;
    constexpr int64_t kStep = kFp4 ? 2 : 1;
    const int64_t pairs = CeilDiv(strip.columns, kPair);
    const int64_t row_bytes = RowBytes();
    HWY_ALIGN uint8_t bytes[kColumns];
    for (int64_t row = 0; row < strip.rows; row += kStep) {
      const uint8_t* const upper = PaddedRow(strip, row, 0);
      const uint8_t* const lower = kFp4 ? PaddedRow(strip, row + 1, 1) : nullptr;
      const uint8_t* const ahead = Ahead(upcoming, row * row_bytes);
      for (int64_t i = 0; i < pairs; ++i) {
        Prefetch<kBytes>(ahead, i * kBytes);
        Octets codes = codes_of(upper, i);
        if constexpr (kFp4) {
          Prefetch<kBytes>(ahead, row_bytes + i * kBytes);
          codes = hn::Or(codes, hn::BitCast(kU8, hn::ShiftLeft<4>(AsShorts(codes_of(lower, i)))));
        }
        hn::Store(codes, kU8, bytes + i * kPair);
      }
      if (plane_.untransposed) {
        WriteOut(plane_.data + (strip.row + row) * plane_.pitch + strip.column, bytes,
                 strip.columns, bypass_cache_);
      } else {
        transposer_.SetRow((tile_row + row) / kStep, bytes, strip.columns);
      }
    }
  }

  const Recipe& recipe_;
  const MatrixView& input_;
  const Plane& plane_;
  const bool bypass_cache_;
  const ScaleContext context_;
  HWY_ALIGN float amax_[kColumns];
  HWY_ALIGN float factors_[kColumns];
  HWY_ALIGN uint32_t stored_[kColumns];
  bool has_offsets_ = false;
  HWY_ALIGN int32_t offsets_[kColumns];
  HWY_ALIGN int16_t short_offsets_[kColumns];
  HWY_ALIGN uint8_t padded_rows_[2][kColumns * kSize];
  FloatPack pack_factors_[kColumns / kPack];
  ByteTransposer<kColumns> transposer_;
};

#endif  // BS_CPU_HAS_VECTORS
}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
