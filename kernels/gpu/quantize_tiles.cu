// Quantization of any recipe, in both directions from one read: a block of threads brings a tile
// into shared memory and then takes it run by run along each direction's lines.
#include "kernels/format/four_over_six.h"
#include "kernels/gpu/encode.cuh"
#include "kernels/gpu/shared_tile.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kRunsPerLine = kTileSize / kRunLength;
constexpr int kSteps = kTileSize * kRunsPerLine / kThreads;

struct Parameters {
  QuantizeArgs args;
  ScaleContext context;
  uint32_t tiles_across;
  Casts casts;
};

// A run's place in its tile.
struct Place {
  int line;
  int first;
};

// The runs of one block go to neighbouring lanes: down 16 lines for 16x16, else along the line.
BS_DEVICE Place PlaceOf(Block block, int step) {
  const int index = step * kThreads + static_cast<int>(threadIdx.x);
  if (block != Block::k16x16) return {index / kRunsPerLine, index % kRunsPerLine * kRunLength};
  return {index % 16 + index / (16 * kRunsPerLine) * 16, index / 16 % kRunsPerLine * kRunLength};
}

BS_DEVICE int LanesPerBlock(Block block) {
  return block == Block::k16x16 ? 16 : BlockLength(block) / kRunLength;
}

// Every lane must call it.
BS_DEVICE BlockScale ChooseFourOrSix(const Recipe& recipe, const ScaleContext& context, float amax,
                                     const Run& run) {
  const ScaleCandidates candidates = FourOverSixCandidates(context, amax);
  float six = 0;
  float four = 0;
  BS_UNROLL
  for (const float value : run) {
    six += CandidateError(recipe.four_over_six, context, candidates.six, value);
    four += CandidateError(recipe.four_over_six, context, candidates.four, value);
  }
  for (int mask = LanesPerBlock(recipe.block) / 2; mask > 0; mask /= 2) {
    six += ShuffleXor(six, mask);
    four += ShuffleXor(four, mask);
  }
  return four < six ? candidates.four : candidates.six;
}

BS_DEVICE Codes EncodeByRounding(const QuantizeArgs& args, const ElementSpec& spec,
                                 Direction direction, int64_t line, int64_t first,
                                 const Run& scaled) {
  const Recipe& recipe = args.recipe;
  const uint64_t key = StochasticKey(recipe.stochastic_seed, direction);
  MatrixView whole;
  whole.row_stride = args.whole_columns;
  return PackCodes(recipe.element == Element::kE2M1, [&](int i) {
    const int64_t position = args.first_position + ElementIndex(whole, direction, line, first + i);
    return EncodeRounded(spec, recipe.rounding, scaled[i], key, position);
  });
}

// kPlain leaves out what IsPlain excludes, and the registers that it would take.
template <DType kDType, bool kPlain, Direction kDirection>
BS_DEVICE void QuantizeLines(const Parameters& given, SharedTile<kDType>& tile, Extent corner,
                             float tile_amax) {
  constexpr bool kRowwise = kDirection == Direction::kRowwise;
  ScaleContext context = InPlace(given).context;
  if (const QuantizeArgs& args = InPlace(given).args;
      args.recipe.global_scale == GlobalScale::kTensor) {
    const Plane& plane = kRowwise ? args.rowwise.plane : args.columnwise.plane;
    SetGlobalScale(args.recipe, *plane.global_scale, context);
  }

  BS_KEEP_LOOP
  for (int step = 0; step < kSteps; ++step) {
    const Parameters& parameters = InPlace(given);
    const QuantizeArgs& args = parameters.args;
    const Recipe& recipe = args.recipe;
    const QuantizeTarget& target = kRowwise ? args.rowwise : args.columnwise;
    const Plane& plane = target.plane;
    const Place place = PlaceOf(recipe.block, step);
    const int64_t line = (kRowwise ? corner.rows : corner.columns) + place.line;
    const int64_t first = (kRowwise ? corner.columns : corner.rows) + place.first;
    Run run;
    float largest = 0;
    if constexpr (kRowwise) {
      const Elements<kDType, kRunLength> elements = tile.Row(place.line, place.first);
      BS_UNROLL
      for (int i = 0; i < kRunLength; ++i) run[i] = elements[i];
      largest = elements.LargestMagnitude();
    } else {
      tile.Column(place.first, place.line, run);
      if (IsTransformed(recipe, kDirection, plane.length, first)) Hadamard(run);
      largest = LargestMagnitude(run);
    }

    float amax = tile_amax;
    if (recipe.block != Block::k128x128) {
      amax = AmaxOf<kRunLength>(run, largest, recipe.non_finite, false, args.non_finite);
      amax = FloatOf(MaxOverLanes(BitsOf(amax), LanesPerBlock(recipe.block)));
    }
    // A lane past the last line still sums errors for its 16x16 block, under that block's scale.
    const int64_t nearest_line = Smaller(line, plane.lines - 1);
    if (!kPlain && target.block_amax != nullptr && first < plane.length) {
      amax = target.block_amax[AmaxIndex(recipe.block, kDirection, AmaxScope::kBlock,
                                         args.input.columns, nearest_line, first)];
    }
    if (recipe.global_scale == GlobalScale::kRow)
      SetGlobalScale(recipe, plane.global_scale[nearest_line], context);
    const BlockScale scale = !kPlain && recipe.four_over_six != FourOverSix::kOff
                                 ? ChooseFourOrSix(recipe, context, amax, run)
                                 : ScaleOf(recipe.scale_rule, context, amax);
    if (line >= plane.lines || first >= plane.length) continue;

    StoreRunScale(recipe.block, plane, line, first, scale.stored);
    const bool no_nan = ScaleRun(recipe, scale.factor, IsFinite(largest), run);
    const Codes codes =
        !kPlain && recipe.rounding != Rounding::kNearestEven
            ? EncodeByRounding(InPlace(given).args, context.element, kDirection, line, first, run)
            : EncodeRun(recipe.element, context.element, parameters.casts, no_nan, run);
    const QuantizeArgs& again = InPlace(given).args;
    if (!kRowwise && plane.untransposed) {
      tile.SetColumnToCodes(place.first, place.line, codes);
    } else {
      StoreRun(again.recipe.element, (kRowwise ? again.rowwise : again.columnwise).plane, line,
               first, codes);
    }
  }
}

template <DType kDType>
BS_DEVICE void StoreUntransposed(const Plane& plane, const SharedTile<kDType>& tile,
                                 Extent corner) {
  BS_KEEP_LOOP
  for (int step = 0; step < kSteps; ++step) {
    const Place place = PlaceOf(Block::k1x128, step);
    const int64_t row = corner.rows + place.line;
    const int64_t column = corner.columns + place.first;
    if (row >= plane.length || column >= plane.lines) continue;
    tile.RowOfCodes(place.line, place.first)
        .template Store<uint8_t>(plane.data + row * plane.pitch + column, plane.lines - column);
  }
}

template <DType kDType, bool kPlain>
__global__ void __launch_bounds__(kThreads, kPlain&& kDType != DType::kFp32 ? 4 : 2)
    QuantizeTilesKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  const QuantizeArgs& args = InPlace(parameters).args;
  const Recipe& recipe = args.recipe;
  const Extent corner{int64_t{blockIdx.x / parameters.tiles_across} * kTileSize,
                      int64_t{blockIdx.x % parameters.tiles_across} * kTileSize};
  SharedTile<kDType> tile;
  const float amax = tile.Load(args, corner.rows, corner.columns, recipe.block == Block::k128x128);
  if (recipe.rowwise)
    QuantizeLines<kDType, kPlain, Direction::kRowwise>(parameters, tile, corner, amax);
  if (recipe.columnwise == Columnwise::kNone) return;

  // Untransposed codes go back through the tile, over the values that they came from.
  const bool untransposed = recipe.columnwise == Columnwise::kUntransposed;
  if (untransposed) __syncthreads();
  QuantizeLines<kDType, kPlain, Direction::kColumnwise>(parameters, tile, corner, amax);
  if (!untransposed) return;
  __syncthreads();
  StoreUntransposed(args.columnwise.plane, tile, corner);
}

}  // namespace

absl::Status QuantizeTiles(Casts casts, Stream& stream, const QuantizeArgs& args) {
  const int64_t across = CeilDiv(args.input.columns, kTileSize);
  const Parameters parameters{args, MakeScaleContext(args.recipe, args.input.dtype, 1),
                              static_cast<uint32_t>(across), casts};
  return WithDType(args.input.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    return Launch(
        stream,
        IsPlain(args) ? QuantizeTilesKernel<kDType, true> : QuantizeTilesKernel<kDType, false>,
        across * CeilDiv(args.input.rows, kTileSize), parameters, SharedTile<kDType>::kBytes);
  });
}

}  // namespace blockscale::gpu
