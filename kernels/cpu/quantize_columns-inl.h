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

// For recipes with columnwise output or square blocks.
inline constexpr Extent kSquareTile{128, 1024};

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
      const int64_t padded = RoundUp(tile.columns, kPack);
      if (!ScaleBlocks(recipe_.scale_rule, context_, amax_, padded, stored_, factors_)) return false;
      StoreAcrossLines(plane_, tile.column, strip.row / length, tile.columns, stored_);
      for (int64_t i = 0; i < padded; i += kPack) {
        pack_factors_[i / kPack] =
            Deinterleave(hn::Load(kF32, factors_ + i), hn::Load(kF32, factors_ + i + kFloatLanes));
      }
      const uint8_t* upcoming = Ahead(At(next.row, next.column), row * RowBytes());
      WithEncoding(recipe_, [&](auto encoding) HWY_ATTR { Encode<encoding>(strip, row, upcoming); });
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

  // Zero past the last column, up to a whole pack.
  void FindMaxima(const Tile& strip) {
    using Bits = MagnitudeBitsOf<kDType>;
    using Lane = std::conditional_t<Bits::kWide, uint32_t, uint16_t>;
    const int64_t padded = RoundUp(strip.columns, kPack);
    Words maxima[kColumns / Bits::kPerVector];
    std::fill_n(maxima, padded / Bits::kPerVector, hn::Zero(kI32));
    for (int64_t row = strip.row; row < strip.row + strip.rows; ++row) {
      const PaddedChunks<kVectorBytes> vectors(At(row, strip.column), strip.columns * kSize);
      for (int64_t i = 0; i < CeilDiv(strip.columns, Bits::kPerVector); ++i) {
        maxima[i] = Bits::Max(maxima[i], Bits::Load(vectors[i]));
      }
    }
    const auto* lanes = reinterpret_cast<const uint8_t*>(maxima);
    for (int64_t i = 0; i < padded; ++i) amax_[i] = Bits::ToFloat(LoadAt<Lane>(lanes, i));
  }

  // `tile_row` is where the strip begins in its tile.
  template <Encoding kEncoding>
  void Encode(const Tile& strip, int64_t tile_row, const uint8_t* upcoming) {
    constexpr int64_t kBytes = kPack * kSize;
    const PackEncoder<kEncoding> encoder(context_.element);
    const int64_t pack_count = CeilDiv(strip.columns, kPack);
    Shorts low_nibbles[kColumns / kPack];
    HWY_ALIGN uint8_t bytes[kColumns + 16];
    for (int64_t row = 0; row < strip.rows; ++row) {
      const PaddedChunks<kBytes> packs(At(strip.row + row, strip.column), strip.columns * kSize);
      const uint8_t* const ahead = Ahead(upcoming, row * RowBytes());
      const bool completes_byte = !encoder.kFp4 || row % 2 == 1 || row + 1 == strip.rows;
      for (int64_t i = 0; i < pack_count; ++i) {
        Prefetch<kBytes>(ahead, i * kBytes);
        Shorts codes = encoder.Codes(LoadPack<kDType>(packs[i]), pack_factors_[i]);
        if (encoder.kFp4 && row % 2 == 1) codes = hn::Or(low_nibbles[i], hn::ShiftLeft<4>(codes));
        if (completes_byte) {
          StorePack<false>(codes, bytes, i);
        } else {
          low_nibbles[i] = codes;
        }
      }
      if (plane_.untransposed) {
        WriteOut(plane_.data + (strip.row + row) * plane_.pitch + strip.column, bytes,
                 strip.columns, bypass_cache_);
      } else if (completes_byte) {
        transposer_.SetRow((tile_row + row) / (encoder.kFp4 ? 2 : 1), bytes, strip.columns);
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
  FloatPack pack_factors_[kColumns / kPack];
  ByteTransposer<kColumns> transposer_;
};

#endif  // BS_CPU_HAS_VECTORS
}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
