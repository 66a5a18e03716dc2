// A 128x128 tile of the input in shared memory, readable along rows and down columns.
#pragma once

#include "kernels/gpu/launch.cuh"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {

inline constexpr int kTileSize = 128;

template <DType kDType>
class SharedTile {
 public:
  static constexpr int kSize = SizeOf(kDType);
  // Exactly 64 KiB for fp32, which is all that some chips have: hence a swizzle and no padding.
  static constexpr int kBytes = kTileSize * kTileSize * kSize;

  BS_DEVICE SharedTile() : memory_(DynamicSharedMemory()) {}

  // Loads the tile at (row, column), zero outside the matrix, and ends with a barrier. Returns the
  // tile's largest AmaxTerm if `find_amax`.
  BS_DEVICE float Load(const QuantizeArgs& args, int64_t row, int64_t column, bool find_amax) {
    constexpr int kPerRow = kTileSize / kChunkLength;
    constexpr int kRowStep = kThreads / kPerRow;
    const int tile_row = static_cast<int>(threadIdx.x) / kPerRow;
    const int tile_column = static_cast<int>(threadIdx.x) % kPerRow * kChunkLength;
    Chunk chunks[kTileSize / kRowStep];
    BS_UNROLL
    for (int i = 0; i < kTileSize / kRowStep; ++i) {
      chunks[i].LoadFrom(args.input, row + tile_row + i * kRowStep, column + tile_column);
    }
    float amax = 0;
    if (find_amax) {
      BS_UNROLL
      for (const Chunk& chunk : chunks) {
        amax = Larger(amax, AmaxOf<kChunkLength>(chunk, chunk.LargestMagnitude(),
                                                 args.recipe.non_finite, false, args.non_finite));
      }
      amax = MaxOverBlock(amax);
    }
    BS_UNROLL
    for (int i = 0; i < kTileSize / kRowStep; ++i) {
      chunks[i].StoreWhole(At(tile_row + i * kRowStep, tile_column));
    }
    __syncthreads();
    return amax;
  }

  // `column` is a multiple of 16.
  BS_DEVICE Elements<kDType, kRunLength> Row(int row, int column) const {
    Elements<kDType, kRunLength> run;
    BS_UNROLL
    for (int i = 0; i < kRunLength / kChunkLength; ++i) {
      run.LoadWhole(At(row, column + i * kChunkLength), i, 1);
    }
    return run;
  }

  // `row` is a multiple of 16.
  BS_DEVICE void Column(int row, int column, float (&run)[kRunLength]) const {
    const uint8_t* const top = At(row, column);
    BS_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      run[i] = Chunk::Widen(LoadAt<typename Chunk::Unit>(top, int64_t{i} * kTileSize));
    }
  }

  // Replaces a column's run with its FP8 codes, for RowOfCodes to read after a barrier.
  BS_DEVICE void SetColumnToCodes(int row, int column, const Words<4>& codes) {
    uint8_t* const top = At(row, column);
    BS_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      top[i * kTileSize * kSize] = static_cast<uint8_t>(codes.at[i / 4] >> (i % 4 * 8));
    }
  }

  BS_DEVICE Words<4> RowOfCodes(int row, int column) const {
    const Elements<kDType, kRunLength> run = Row(row, column);
    Words<4> codes{};
    BS_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      codes.at[i / 4] |= ((run.at[i * kSize / 4] >> (i * kSize % 4 * 8)) & 0xFF) << (i % 4 * 8);
    }
    return codes;
  }

 private:
  static constexpr int kChunkLength = 16 / kSize;
  using Chunk = Elements<kDType, kChunkLength>;

  // Lanes that read one column 16 rows apart land in different banks.
  BS_DEVICE uint8_t* At(int row, int column) const {
    return memory_ + (row * kTileSize * kSize + ((column * kSize) ^ (row & 0x70)));
  }

  // Borrows the tile's memory before the tile is stored in it.
  BS_DEVICE float MaxOverBlock(float value) {
    constexpr int kLanes = 32;
    auto* const partial = reinterpret_cast<uint32_t*>(memory_);
    uint32_t bits = MaxOverLanes(BitsOf(value), kLanes);
    if (threadIdx.x % kLanes == 0) partial[threadIdx.x / kLanes] = bits;
    __syncthreads();
    BS_UNROLL
    for (int i = 0; i < kThreads / kLanes; ++i) bits = Larger(bits, partial[i]);
    __syncthreads();
    return FloatOf(bits);
  }

  uint8_t* memory_;
};

}  // namespace blockscale::gpu
