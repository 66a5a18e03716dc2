// Quantization of any recipe, in both directions from one read: a block of threads brings a tile
// into shared memory and then takes it along each direction's lines, by patches where it can and
// else run by run.
#include "kernels/format/four_over_six.h"
#include "kernels/gpu/quantize_patch.cuh"
#include "kernels/gpu/shared_tile.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kRunsPerLineShift = 3;
static_assert(kRunLength << kRunsPerLineShift == kTileSize);
static_assert(kThreads * kPatchLines * kRunLength == kTileSize * kTileSize);

struct Parameters {
  QuantizeArgs args;
  ScaleContext context;
  RowPieces tiles;
  int stack_shift;  // A block of threads takes 2^stack_shift tiles, one above the other.
  Casts casts;
  bool aligned_input;
  PatchPlane planes[2];  // By Direction.
  bool by_patches[2];
};

// A run's place in its tile.
struct Place {
  int line;
  int first;
};

BS_DEVICE Place PlaceOfPatch(Direction direction, int stack_shift) {
  const int shift = kRunsPerLineShift + (direction == Direction::kRowwise ? 0 : stack_shift);
  return {static_cast<int>(threadIdx.x >> shift) * kPatchLines,
          static_cast<int>(threadIdx.x & ((1 << shift) - 1)) * kRunLength};
}

// The runs of one block go to neighbouring lanes: down 16 lines for 16x16, else along the line.
// Either way, 32 lanes cover the lines that their patches do.
BS_DEVICE Place PlaceOfRun(Block block, Place patch, int step) {
  if (block != Block::k16x16) return {patch.line + step, patch.first};
  const int thread = static_cast<int>(threadIdx.x);
  return {thread / 32 * 16 + thread % 16, (thread / 16 % 2 + 2 * step) * kRunLength};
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

// Returns false, in the whole wave, if it has written nothing.
template <DType kDType, Direction kDirection>
BS_DEVICE bool QuantizeByPatches(const Parameters& parameters, SharedTile<kDType>& tile,
                                 Extent corner, float tile_amax) {
  constexpr bool kRowwise = kDirection == Direction::kRowwise;
  if (!parameters.by_patches[static_cast<int>(kDirection)]) return false;
  const Recipe& recipe = parameters.args.recipe;
  const Plane& target = (kRowwise ? parameters.args.rowwise : parameters.args.columnwise).plane;
  const ScaleContext context = ContextOf<kDType>(recipe, target, parameters.context);
  const Place in_tile = PlaceOfPatch(kDirection, parameters.stack_shift);
  Patch<kDType> patch;
  if constexpr (kRowwise) {
    BS_UNROLL
    for (int i = 0; i < kPatchLines; ++i) patch[i] = tile.Row(in_tile.line, in_tile.first, i);
  } else {
    tile.Columns(in_tile.first, in_tile.line, patch);
    if constexpr (kDType == DType::kBf16) {
      if (recipe.rht) TransformPatch(patch);
    }
  }
  const PatchPlane& plane = parameters.planes[static_cast<int>(kDirection)];
  const PatchPlace place{
      static_cast<uint32_t>((kRowwise ? corner.rows : corner.columns) + in_tile.line),
      static_cast<uint32_t>((kRowwise ? corner.columns : corner.rows) + in_tile.first)};
  return QuantizePatch(recipe, context, plane, place, patch, tile_amax,
                       [&](const PatchCodes& codes) {
                         if (!kRowwise && target.untransposed) {
                           tile.SetColumnsToCodes(in_tile.first, in_tile.line, codes);
                         } else {
                           StorePatch(recipe.element, plane, place, codes);
                         }
                       });
}

// kPlain leaves out what IsPlain excludes, and the registers that it would take.
template <DType kDType, bool kPlain, Direction kDirection>
BS_DEVICE void QuantizeByRuns(const Parameters& given, SharedTile<kDType>& tile, Extent corner,
                              float tile_amax) {
  constexpr bool kRowwise = kDirection == Direction::kRowwise;
  const Parameters& start = InPlace(given);
  ScaleContext context = ContextOf<kDType>(
      start.args.recipe, (kRowwise ? start.args.rowwise : start.args.columnwise).plane,
      start.context);

  BS_KEEP_LOOP
  for (int step = 0; step < kPatchLines; ++step) {
    const Parameters& parameters = InPlace(given);
    const QuantizeArgs& args = parameters.args;
    const Recipe& recipe = args.recipe;
    const QuantizeTarget& target = kRowwise ? args.rowwise : args.columnwise;
    const Plane& plane = target.plane;
    const Place place = PlaceOfRun(
        recipe.block, PlaceOfPatch(kDirection, kPlain ? parameters.stack_shift : 0), step);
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
    Codes codes;
    if constexpr (kPlain) {
      codes = EncodeNearest(recipe, context.element, parameters.casts, no_nan, run);
    } else if (recipe.rounding == Rounding::kNearestEven) {
      codes = EncodeRun(recipe.element, context.element, parameters.casts, no_nan, run);
    } else {
      codes = EncodeByRounding(InPlace(given).args, context.element, kDirection, line, first, run);
    }
    const QuantizeArgs& again = InPlace(given).args;
    if (!kRowwise && plane.untransposed) {
      tile.SetColumnToCodes(place.first, place.line, codes);
    } else {
      StoreRun(again.recipe.element, (kRowwise ? again.rowwise : again.columnwise).plane, line,
               first, codes);
    }
  }
}

template <DType kDType, bool kPlain, Direction kDirection>
BS_DEVICE void QuantizeLines(const Parameters& given, SharedTile<kDType>& tile, Extent corner,
                             float tile_amax) {
  if constexpr (kPlain) {
    if (QuantizeByPatches<kDType, kDirection>(InPlace(given), tile, corner, tile_amax)) return;
  }
  QuantizeByRuns<kDType, kPlain, kDirection>(given, tile, corner, tile_amax);
}

template <DType kDType>
BS_DEVICE void StoreUntransposed(const Plane& plane, const SharedTile<kDType>& tile,
                                 Extent corner) {
  BS_KEEP_LOOP
  for (int step = 0; step < kPatchLines; ++step) {
    const Place place = PlaceOfRun(Block::k1x128, PlaceOfPatch(Direction::kRowwise, 0), step);
    const int64_t row = corner.rows + place.line;
    const int64_t column = corner.columns + place.first;
    if (row >= plane.length || column >= plane.lines) continue;
    tile.RowOfCodes(place.line, place.first)
        .template Store<uint8_t>(plane.data + row * plane.pitch + column, plane.lines - column);
  }
}

constexpr int MostThreads(DType dtype, bool plain) {
  return plain && dtype != DType::kFp32 ? 2 * kThreads : kThreads;
}

// Two stacked tiles halve the scattered writes of transposed scales, each of which costs about as
// much as a whole line of codes. NVFP4 is bound by arithmetic, which more and smaller blocks
// overlap better.
bool GainsByStacking(const QuantizeArgs& args) {
  const Recipe& recipe = args.recipe;
  return MostThreads(args.input.dtype, IsPlain(args)) > kThreads && args.input.rows > kTileSize &&
         recipe.columnwise == Columnwise::kTransposed && BlockLines(recipe.block) == 1 &&
         recipe.format != Format::kNvfp4;
}

template <DType kDType, bool kPlain>
__global__ void __launch_bounds__(MostThreads(kDType, kPlain),
                                  kPlain || kDType == DType::kFp32 ? 2 : 3)
    QuantizeTilesKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  const QuantizeArgs& args = InPlace(parameters).args;
  const Recipe& recipe = args.recipe;
  const auto [stack, column] = parameters.tiles.At(blockIdx.x);
  const Extent corner{stack * kTileSize << parameters.stack_shift, column};
  SharedTile<kDType> tile;
  const float amax = tile.Load(args, corner.rows, corner.columns, parameters.aligned_input,
                               recipe.block == Block::k128x128);
  if (recipe.rowwise)
    QuantizeLines<kDType, kPlain, Direction::kRowwise>(parameters, tile, corner, amax);
  if (recipe.columnwise == Columnwise::kNone) return;

  // Untransposed codes go back through the tile, over the values that they came from.
  const bool untransposed = recipe.columnwise == Columnwise::kUntransposed;
  if (untransposed) __syncthreads();
  QuantizeLines<kDType, kPlain, Direction::kColumnwise>(parameters, tile, corner, amax);
  if (!untransposed) return;
  __syncthreads();
  StoreUntransposed(InPlace(parameters).args.columnwise.plane, tile, corner);
}

}  // namespace

absl::Status QuantizeTiles(Casts casts, int64_t shared_bytes, Stream& stream,
                           const QuantizeArgs& args) {
  // A multiprocessor must hold two blocks, for one to load while the other computes.
  const bool room = shared_bytes > int64_t{4} * SharedTile<DType::kBf16>::kBytes;
  const int stack_shift = room && GainsByStacking(args) ? 1 : 0;
  MatrixView stacks = args.input;
  stacks.rows = CeilDiv(stacks.rows, kTileSize << stack_shift);
  const PatchPlane rowwise(args.recipe, args.rowwise.plane, kRunLength);
  const PatchPlane columnwise(args.recipe, args.columnwise.plane, kRunLength);
  const Parameters parameters{
      args,
      MakeScaleContext(args.recipe, args.input.dtype, 1),
      RowPieces(stacks, kTileSize, kTileSize),
      stack_shift,
      casts,
      IsAligned(args.input),
      {rowwise, columnwise},
      {rowwise.usable() && SuitsPatches(casts, args, Direction::kRowwise),
       columnwise.usable() && SuitsPatches(casts, args, Direction::kColumnwise)}};
  return WithDType(args.input.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    return Launch(
        stream,
        IsPlain(args) ? QuantizeTilesKernel<kDType, true> : QuantizeTilesKernel<kDType, false>,
        stacks.rows * CeilDiv(stacks.columns, kTileSize), parameters,
        SharedTile<kDType>::kBytes << stack_shift, kThreads << stack_shift);
  });
}

}  // namespace blockscale::gpu
