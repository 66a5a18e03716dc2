// The GEMM of up to 16 rows, bound by reading the weights once. Their codes become bf16 in
// registers, exactly, and feed the matrix units; sums are promoted to fp32 every 128 of K.
//
// A block takes 32 lines of B as two tiles of 16. Its squads, each of the lanes that share a matrix
// instruction, take turns along K. Of each chunk of 128, a lane holds 32 consecutive elements of
// its lines. That is not the order in which the instruction numbers K, but a sum does not care, so
// long as A is laid out to match.
#include <algorithm>
#include <array>

#include "kernels/gpu/group_table.cuh"
#include "kernels/gpu/pack.h"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kChunk = 128;
constexpr int kPerLane = 32;
constexpr int kLines = 32;

// How a MatrixUnit spreads a tile over its lanes.
template <typename Unit>
struct Squad : Unit {
  static constexpr int kCount = kThreads / Unit::kLanes;
  static constexpr int kRows = Unit::kLanes / 4;
  static constexpr int kLinesPerLane = 16 / kRows;
  static constexpr int kSumsPerLine = 4 / kLinesPerLane;
};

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

struct Group {
  GemmGroup gemm;
  PackedLines codes;      // Of whole lanes' shares.
  const uint8_t* scales;  // As [line][chunk][block].
};

struct Parameters {
  GroupTable<Group> groups;
  Activations activations;
  ElementSpec spec;  // Of the weights.
  int shares;        // In a line.
};

BS_INLINE bool ScalesLater(const GemmOperand& operand) {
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
template <Format kFormat>
struct Share {
  static constexpr int kBits = kFormat == Format::kMxfp4 || kFormat == Format::kNvfp4 ? 4 : 8;
  static constexpr bool kScalesLater = kFormat == Format::kFp8Block;
  using Stored =
      std::conditional_t<kScalesLater, uint32_t,
                         std::conditional_t<kFormat == Format::kNvfp4, uint16_t, uint8_t>>;
  static constexpr int kStoredPerChunk = kScalesLater ? 1 : kChunk / kPerLane;

  Words<kBits> codes;
  uint32_t stored;  // Its scale or, for NVFP4, its two.
};

// Turns a Share into bf16 pairs.
template <typename Unit, Format kFormat>
class PairDecoder {
 public:
  BS_DEVICE PairDecoder(const ElementSpec& spec, const Share<kFormat>& share)
      : spec_(spec), share_(share) {
    bool finite = true;
    if constexpr (kBits == 8) {
      BS_UNROLL
      for (const uint32_t word : share.codes.at) finite &= !HasNonFinite(spec, word);
    }
    BS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t byte =
          (kFormat == Format::kNvfp4 ? share.stored >> (8 * half) : share.stored) & 0xFF;
      const float scale = share.kScalesLater ? 1 : DecodeScale(kFormat, byte);
      scales_[half] = finite ? BitsOf(scale) >> 16 : kBf16Nan;
    }
  }

  // Laid over a bf16's low exponent bits, a code is its value times a power of two.
  BS_DEVICE uint32_t operator[](int index) const {
    constexpr int kPerWord = 16 / kBits;
    const uint32_t mask = ((spec_.sign_bit - 1) << (7 - spec_.mantissa_bits)) * 0x10001;
    const uint32_t on_top = share_.codes.at[index / kPerWord]
                            << (16 - kBits * (index % kPerWord + 1));
    const uint32_t tiny =
        (on_top & 0x80008000) | ((on_top >> (9 - kBits + spec_.mantissa_bits)) & mask);
    return Unit::Scale(tiny, (254 - spec_.bias) << 7, scales_[index / 8]);
  }

 private:
  static constexpr int kBits = Share<kFormat>::kBits;

  const ElementSpec& spec_;
  const Share<kFormat>& share_;
  uint32_t scales_[2];
};

// Adds one chunk's products for a lane's lines of one tile, and kHalves * Unit::kRows rows.
template <typename Unit, Format kFormat, int kHalves>
BS_DEVICE void AddChunk(const ElementSpec& spec, const Share<kFormat> (&lines)[Unit::kLinesPerLane],
                        const Words<16> (&rows)[kHalves],
                        const float (&row_scales)[kHalves][Unit::kSumsPerLine],
                        float (&totals)[kHalves][4]) {
  constexpr int kOwn = Unit::kLinesPerLane;
  const PairDecoder<Unit, kFormat> upper(spec, lines[0]);
  const PairDecoder<Unit, kFormat> lower(spec, lines[kOwn - 1]);
  float sums[kHalves][4] = {};
  BS_UNROLL
  for (int pair = 0; pair < kPerLane / 2; pair += 2) {
    uint32_t weights[2 * kOwn];
    BS_UNROLL
    for (int i = 0; i < 2 * kOwn; ++i)
      weights[i] = (i % kOwn == 0 ? upper : lower)[pair + i / kOwn];
    BS_UNROLL
    for (int half = 0; half < kHalves; ++half)
      Unit::MultiplyAdd(weights, &rows[half].at[pair], sums[half]);
  }
  BS_UNROLL
  for (int i = 0; i < 4 * kHalves; ++i) {
    const float sum = sums[i / 4][i % 4];
    const float scaled = Share<kFormat>::kScalesLater
                             ? sum * FloatOf(lines[i % 4 / Unit::kSumsPerLine].stored)
                             : sum;
    totals[i / 4][i % 4] =
        fmaf(scaled, row_scales[i / 4][i % Unit::kSumsPerLine], totals[i / 4][i % 4]);
  }
}

template <typename Unit, Format kFormat, int kHalves>
__global__ void __launch_bounds__(kThreads, 2)
    SkinnyKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  using LaneShare = Share<kFormat>;
  constexpr int kSquads = Unit::kCount;
  constexpr int kRows = Unit::kRows;
  constexpr int kOwn = Unit::kLinesPerLane;
  constexpr int kSums = Unit::kSumsPerLine;
  __shared__ float squad_sums[kSquads][kRows * kHalves][kLines + 1];
  const auto& entry = InPlace(parameters).groups.Find(blockIdx.x);
  const GemmGroup& group = entry.group.gemm;
  const Activations& a = parameters.activations;
  const auto chunks = static_cast<int>(a.chunks);
  const int64_t first_line = (blockIdx.x - entry.first_tile) * kLines;
  const int squad = static_cast<int>(threadIdx.x) / Unit::kLanes;
  const int across = Unit::Across(static_cast<int>(threadIdx.x) % Unit::kLanes);
  const int along = Unit::Along(static_cast<int>(threadIdx.x) % Unit::kLanes);

  // Lines and rows past the end repeat the last one, and are not stored.
  const auto last_line = static_cast<int>(Smaller<int64_t>(group.b.lines - first_line, kLines) - 1);
  const auto last_row = static_cast<int>(group.a.lines - 1);
  const auto pitch = static_cast<int>(entry.group.codes.pitch);
  const uint8_t* const codes = InDeviceMemory(entry.group.codes.data) + first_line * pitch;
  const uint8_t* const scales =
      InDeviceMemory(entry.group.scales) +
      first_line * chunks * LaneShare::kStoredPerChunk * sizeof(typename LaneShare::Stored);
  const int64_t first_row_chunk = (group.a.first_line - a.a.first_line) * chunks;
  const auto load = [&](int chunk, int tile, LaneShare(&lines)[kOwn]) {
    BS_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int line = Smaller(16 * tile + kRows * i + across, last_line);
      const int scale =
          (line * chunks + chunk) * LaneShare::kStoredPerChunk + along % LaneShare::kStoredPerChunk;
      lines[i] = {};
      if (4 * chunk + along < parameters.shares)
        lines[i].codes.LoadWhole(codes +
                                 (line * pitch + (4 * chunk + along) * 4 * LaneShare::kBits));
      if (chunk < chunks) lines[i].stored = LoadAt<typename LaneShare::Stored>(scales, scale);
    }
  };

  // Each tile's next load is in flight while the other tile is multiplied.
  float totals[2][kHalves][4] = {};
  LaneShare tiles[2][kOwn];
  load(squad, 0, tiles[0]);
  load(squad, 1, tiles[1]);
  // Every squad takes the same number of turns, in case two share a wave.
  BS_KEEP_LOOP
  for (int chunk = squad; chunk - squad < chunks; chunk += kSquads) {
    const auto row_chunk = [&](int row) {
      return first_row_chunk + (Smaller(row, last_row) * chunks + Smaller(chunk, chunks - 1));
    };
    Words<16> rows[kHalves];
    float row_scales[kHalves][kSums];
    BS_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      BS_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        rows[half].LoadWhole(
            a.values + row_chunk(kRows * half + across) * kChunk * 2 + (quarter * 4 + along) * 16,
            quarter, 1);
      }
      BS_UNROLL
      for (int i = 0; i < kSums; ++i)
        row_scales[half][i] = a.scales[row_chunk(kRows * half + kSums * along + i)];
    }
    BS_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      AddChunk<Unit>(parameters.spec, tiles[tile], rows, row_scales, totals[tile]);
      load(chunk + kSquads, tile, tiles[tile]);
    }
  }

  BS_UNROLL
  for (int i = 0; i < 8 * kHalves; ++i) {
    const int tile = i / (4 * kHalves);
    const int half = i / 4 % kHalves;
    squad_sums[squad][kRows * half + kSums * along + i % kSums]
              [16 * tile + i % 4 / kSums * kRows + across] = totals[tile][half][i % 4];
  }
  __syncthreads();
  for (int i = static_cast<int>(threadIdx.x); i < (last_row + 1) * kLines; i += kThreads) {
    const int row = i / kLines;
    const int64_t line = first_line + i % kLines;
    if (line >= group.b.lines) continue;
    float sum = 0;
    BS_UNROLL
    for (const auto& sums : squad_sums) sum += sums[row][i % kLines];
    StoreFinished(group.epilogue, row, line,
                  sum * GlobalFactor(group.a, row) * GlobalFactor(group.b, line));
  }
}

template <Format kFormat>
auto KernelFor(int64_t rows) {
  return WithMatrixUnit([&](auto unit) {
    using Unit = Squad<decltype(unit)>;
    return rows <= Unit::kRows ? &SkinnyKernel<Unit, kFormat, 1>
                               : &SkinnyKernel<Unit, kFormat, Unit::kLinesPerLane>;
  });
}

absl::StatusOr<Group> Prepare(Packer& packer, const GemmGroup& gemm, int64_t chunks) {
  const GemmOperand& b = gemm.b;
  ScaleMap map;
  if (ScalesLater(b)) map.type = ScaleType::kFp32;
  map.column.high_stride = 1;
  map.row.high_stride = chunks * kChunk / BlockLength(b.recipe.block);
  Group group{gemm};
  BS_ASSIGN_OR_RETURN(
      group.scales,
      packer.Scales(b, "chunks", map, b.lines * map.row.high_stride * SizeOf(map.type)));
  BS_ASSIGN_OR_RETURN(group.codes, packer.Codes(b, {b.lines, RoundUp(b.depth, kPerLane)}));
  return group;
}

}  // namespace

bool IsSkinny(const GemmArgs& args) {
  constexpr int64_t kLongest = 1 << 24;  // Keeps offsets within a block's lines to 32 bits.
  const GemmGroup& group = args.any();
  const bool exact = group.a.quantized || group.a.plain.dtype == DType::kBf16;
  const bool fits = group.a.depth != 0 && group.a.depth <= kLongest &&
                    std::ranges::all_of(args.groups, [](const GemmGroup& each) {
                      return each.b.plane.pitch <= kLongest;
                    });
  return exact && fits && args.most_rows() <= 16;
}

absl::Status GemmSkinny(Stream& stream, const GemmArgs& args) {
  const bool fp4 = args.any().b.recipe.element == Element::kE2M1;
  Activations activations{args.whole_a(), CeilDiv(args.any().a.depth, kChunk), fp4 ? 4 : 2};
  const int64_t row_chunks = activations.a.lines * activations.chunks;
  BS_ASSIGN_OR_RETURN(activations.values, args.workspace->Scratch(row_chunks * (2 * kChunk + 4)));
  activations.scales = reinterpret_cast<float*>(activations.values + row_chunks * 2 * kChunk);
  BS_RETURN_IF_ERROR(Launch(stream, ArrangeActivationsKernel,
                            StridingBlocks(stream, row_chunks * kChunk / kRunLength), activations));

  Packer packer(stream, *args.workspace);
  std::vector<Group> groups(args.groups.size());
  for (size_t i = 0; i < groups.size(); ++i) {
    BS_ASSIGN_OR_RETURN(groups[i], Prepare(packer, args.groups[i], activations.chunks));
  }
  const GemmOperand& b = args.any().b;
  BS_ASSIGN_OR_RETURN(const auto table,
                      GroupTable<Group>::Of(stream, *args.workspace, groups, [&](const Group&) {
                        return CeilDiv(b.lines, kLines);
                      }));
  const int64_t rows = args.most_rows();
  const std::array kernels{KernelFor<Format::kMxfp8>(rows), KernelFor<Format::kMxfp4>(rows),
                           KernelFor<Format::kNvfp4>(rows), KernelFor<Format::kFp8Block>(rows)};
  return Launch(stream, kernels[static_cast<int>(b.recipe.format)], table.tiles(),
                Parameters{table, activations, SpecOf(b.recipe.element),
                           static_cast<int>(CeilDiv(b.depth, kPerLane))});
}

}  // namespace blockscale::gpu
