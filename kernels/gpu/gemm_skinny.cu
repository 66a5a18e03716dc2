// The GEMM of up to 16 rows, bound by reading the weights once. Their codes become bf16 in
// registers, exactly, and feed the matrix units; sums are promoted to fp32 every 128 of K.
//
// A block takes 32 lines of B, and its eight squads of 32 lanes take turns along K. Of each chunk
// of 128, a lane holds 32 consecutive elements of four lines. That is not the order in which the
// instruction numbers K, but a sum does not care, so long as A is laid out to match.
#include "kernels/gpu/group_table.cuh"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kChunk = 128;
constexpr int kPerLane = 32;
constexpr int kLines = 32;
constexpr int kLinesPerLane = 4;
constexpr int kSquads = kThreads / 32;

// A's bf16 values as [row][chunk][quarter of a lane's elements][lane][8], and the fp32 scale of
// each [row][chunk]. Only fp8-block's scales are applied after the product; the others are exact
// before.
struct Activations {
  GemmOperand a;
  int64_t chunks;
  int pair_distance;  // Codes half a word apart share a register.
  uint8_t* values;
  float* scales;
};

struct Parameters {
  GroupTable<GemmGroup> groups;
  Activations activations;
};

BS_DEVICE bool ScalesLater(const GemmOperand& operand) {
  return operand.quantized && operand.recipe.format == Format::kFp8Block;
}

template <int kDistance>
BS_DEVICE Words<8> InPairOrder(const float (&run)[kRunLength]) {
  Words<8> pairs;
  BS_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int low = i / kDistance * 2 * kDistance + i % kDistance;
    pairs.at[i] = ToBf16(run[low]) | (uint32_t{ToBf16(run[low + kDistance])} << 16);
  }
  return pairs;
}

__global__ void __launch_bounds__(kThreads)
    ArrangeActivationsKernel(BS_KERNEL_PARAMETER Activations target) {
  constexpr int kRuns = kChunk / kRunLength;
  const GemmOperand& a = target.a;
  for (int64_t index = ThreadInGrid(); index < a.lines * target.chunks * kRuns;
       index += ThreadsInGrid()) {
    const int64_t row_chunk = index / kRuns;
    const int64_t row = row_chunk / target.chunks;
    const auto run_index = static_cast<int>(index % kRuns);
    const int64_t first = row_chunk % target.chunks * kChunk + run_index * kRunLength;
    float run[kRunLength];
    WidenRun(a, row, first, ScalesLater(a) ? Scaling::kNone : Scaling::kBlock, run);
    if (run_index == 0)
      target.scales[row_chunk] =
          ScalesLater(a) ? BlockScaleAt(a.recipe, a.plane, a.first_line + row, first) : 1;
    const Words<8> pairs = target.pair_distance == 2 ? InPairOrder<2>(run) : InPairOrder<4>(run);
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words<4> quarter{{pairs.at[4 * half], pairs.at[4 * half + 1], pairs.at[4 * half + 2],
                              pairs.at[4 * half + 3]}};
      quarter.StoreWhole(target.values + row_chunk * kChunk * 2 +
                         ((run_index % 2 * 2 + half) * 4 + run_index / 2) * 16);
    }
  }
}

// A lane's share of one chunk of one line.
template <int kBits>
struct LaneCodes {
  Words<kBits> codes;
  uint32_t stored[2];  // The scales of its two halves.

  // Past the end of the line, the codes are zero and the scales those of its last block.
  BS_DEVICE void Load(const GemmOperand& b, int64_t stored_line, int64_t first) {
    constexpr int kShift = kBits == 4 ? 1 : 0;
    codes.template Load<uint8_t>(b.plane.data, stored_line * b.plane.pitch + (first >> kShift),
                                 (b.depth - first + kShift) >> kShift);
    stored[0] = StoredScaleAt(b.recipe, b.plane, stored_line, Smaller(first, b.depth - 1));
    stored[1] = kBits == 4 ? StoredScaleAt(b.recipe, b.plane, stored_line,
                                           Smaller(first + kRunLength, b.depth - 1))
                           : stored[0];
  }
};

// Turns a LaneCodes into bf16 pairs.
template <int kBits>
class PairDecoder {
 public:
  BS_DEVICE void Prepare(const Recipe& recipe, const ElementSpec& spec,
                         const LaneCodes<kBits>& lane) {
    shift_ = 9 - kBits + spec.mantissa_bits;
    mask_ = ((spec.sign_bit - 1) << (7 - spec.mantissa_bits)) * 0x10001;
    rebias_ = ((254 - spec.bias) << 7) * 0x10001;
    const bool later = recipe.format == Format::kFp8Block;
    bool finite = true;
    if constexpr (kBits == 8) {
      BS_UNROLL
      for (const uint32_t word : lane.codes.at) finite = finite && !HasNonFinite(spec, word);
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float scale = later ? 1 : DecodeScale(recipe.format, lane.stored[half]);
      scales_[half] = (finite ? BitsOf(scale) >> 16 : kBf16Nan) * 0x10001;
    }
  }

  // Laid over a bf16's low exponent bits, a code is its value times a power of two.
  BS_DEVICE uint32_t Pair(const LaneCodes<kBits>& lane, int index) const {
    constexpr int kPerWord = 16 / kBits;
    const uint32_t on_top = lane.codes.at[index / kPerWord]
                            << (16 - kBits * (index % kPerWord + 1));
    const uint32_t tiny = (on_top & 0x80008000) | ((on_top >> shift_) & mask_);
    return MultiplyBf16Pairs(MultiplyBf16Pairs(tiny, rebias_), scales_[index / 8]);
  }

 private:
  int shift_ = 0;
  uint32_t mask_ = 0;
  uint32_t rebias_ = 0;
  uint32_t scales_[2] = {};
};

// Adds one chunk's products for lines l and l + 8 of a tile of 16, and 8 * kHalves rows.
template <int kBits, int kHalves>
BS_DEVICE void AddChunk(const Recipe& recipe, const ElementSpec& spec,
                        const LaneCodes<kBits>* lines, const Words<16> (&rows)[kHalves],
                        const float (&row_scales)[kHalves][2], float (&totals)[kHalves][4]) {
  PairDecoder<kBits> decoders[2];
  decoders[0].Prepare(recipe, spec, lines[0]);
  decoders[1].Prepare(recipe, spec, lines[1]);
  float sums[kHalves][4] = {};
  BS_UNROLL
  for (int pair = 0; pair < kPerLane / 2; pair += 2) {
    const uint32_t weights[] = {decoders[0].Pair(lines[0], pair), decoders[1].Pair(lines[1], pair),
                                decoders[0].Pair(lines[0], pair + 1),
                                decoders[1].Pair(lines[1], pair + 1)};
    BS_UNROLL
    for (int half = 0; half < kHalves; ++half)
      MultiplyAdd16x8x16(weights, rows[half].at[pair], rows[half].at[pair + 1], sums[half]);
  }
  BS_UNROLL
  for (int i = 0; i < 4 * kHalves; ++i) {
    const float line_scale =
        recipe.format == Format::kFp8Block ? FloatOf(lines[i % 4 / 2].stored[0]) : 1;
    float& total = totals[i / 4][i % 4];
    total = fmaf(sums[i / 4][i % 4] * line_scale, row_scales[i / 4][i % 2], total);
  }
}

template <int kBits, int kHalves>
__global__ void __launch_bounds__(kThreads, 2)
    SkinnyKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  __shared__ float squad_sums[kSquads][8 * kHalves][kLines + 1];
  const auto& entry = parameters.groups.Find(blockIdx.x);
  const GemmGroup& group = entry.group;
  const GemmOperand b = group.b;
  const Activations& a = parameters.activations;
  const ElementSpec spec = SpecOf(b.recipe.element);
  const int64_t first_line = (blockIdx.x - entry.first_tile) * kLines;
  const int squad = static_cast<int>(threadIdx.x) / 32;
  const int across = static_cast<int>(threadIdx.x) % 32 / 4;
  const int along = static_cast<int>(threadIdx.x) % 4;
  // Lines and rows past the end repeat the last one, and are not stored.
  const auto load = [&](int64_t chunk, LaneCodes<kBits>(&lines)[kLinesPerLane]) {
    BS_UNROLL
    for (int i = 0; i < kLinesPerLane; ++i) {
      lines[i].Load(b, b.first_line + Smaller(first_line + 8 * i + across, b.lines - 1),
                    chunk * kChunk + along * kPerLane);
    }
  };
  const int64_t first_row = group.a.first_line - a.a.first_line;
  const int last_row = static_cast<int>(group.a.lines) - 1;

  float totals[2][kHalves][4] = {};
  LaneCodes<kBits> next[kLinesPerLane];
  load(squad, next);
  // Every squad takes the same number of turns, since two may share a wave.
  for (int64_t chunk = squad; chunk - squad < a.chunks; chunk += kSquads) {
    LaneCodes<kBits> lines[kLinesPerLane];
    BS_UNROLL
    for (int i = 0; i < kLinesPerLane; ++i) lines[i] = next[i];
    load(chunk + kSquads, next);
    const auto row_chunk = [&](int row) {
      return (first_row + Smaller(row, last_row)) * a.chunks + Smaller(chunk, a.chunks - 1);
    };
    Words<16> rows[kHalves];
    float row_scales[kHalves][2];
    BS_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      BS_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        rows[half].LoadWhole(
            a.values + row_chunk(8 * half + across) * kChunk * 2 + (quarter * 4 + along) * 16,
            quarter, 1);
      }
      row_scales[half][0] = a.scales[row_chunk(8 * half + 2 * along)];
      row_scales[half][1] = a.scales[row_chunk(8 * half + 2 * along + 1)];
    }
    AddChunk(b.recipe, spec, lines, rows, row_scales, totals[0]);
    AddChunk(b.recipe, spec, lines + 2, rows, row_scales, totals[1]);
  }

  BS_UNROLL
  for (int i = 0; i < 8 * kHalves; ++i) {
    const int tile = i / (4 * kHalves);
    const int half = i / 4 % kHalves;
    squad_sums[squad][8 * half + 2 * along + i % 2][16 * tile + i % 4 / 2 * 8 + across] =
        totals[tile][half][i % 4];
  }
  __syncthreads();
  for (int i = static_cast<int>(threadIdx.x); i < (last_row + 1) * kLines; i += kThreads) {
    const int row = i / kLines;
    const int64_t line = first_line + i % kLines;
    if (line >= b.lines) continue;
    float sum = 0;
    BS_UNROLL
    for (const auto& sums : squad_sums) sum += sums[row][i % kLines];
    StoreFinished(group.epilogue, row, line,
                  sum * GlobalFactor(group.a, row) * GlobalFactor(b, line));
  }
}

}  // namespace

bool IsSkinny(const GemmArgs& args) {
  const GemmGroup& group = args.any();
  const bool exact = group.a.quantized || group.a.plain.dtype == DType::kBf16;
  return exact && args.most_rows() <= 16 && group.a.depth != 0 && !group.b.plane.untransposed;
}

absl::Status GemmSkinny(Stream& stream, const GemmArgs& args) {
  const bool fp4 = args.any().b.recipe.element == Element::kE2M1;
  Activations activations{args.whole_a(), CeilDiv(args.any().a.depth, kChunk), fp4 ? 4 : 2};
  const int64_t row_chunks = activations.a.lines * activations.chunks;
  BS_ASSIGN_OR_RETURN(activations.values, args.workspace->Scratch(row_chunks * (2 * kChunk + 4)));
  activations.scales = reinterpret_cast<float*>(activations.values + row_chunks * 2 * kChunk);
  BS_RETURN_IF_ERROR(Launch(stream, ArrangeActivationsKernel,
                            StridingBlocks(stream, row_chunks * kChunk / kRunLength), activations));

  BS_ASSIGN_OR_RETURN(
      const auto groups,
      GroupTable<GemmGroup>::Of(stream, *args.workspace, args.groups, [](const GemmGroup& group) {
        return CeilDiv(group.b.lines, kLines);
      }));
  const auto few = fp4 ? SkinnyKernel<4, 1> : SkinnyKernel<8, 1>;
  const auto more = fp4 ? SkinnyKernel<4, 2> : SkinnyKernel<8, 2>;
  return Launch(stream, args.most_rows() <= 8 ? few : more, groups.tiles(),
                Parameters{groups, activations});
}

}  // namespace blockscale::gpu
