// Blockwise FP8 on Hopper. Each block stays on its multiprocessor and takes tile after tile. One
// thread feeds a ring of stages with tensor copies; the other warpgroups multiply each stage's 128
// of K on the FP8 cores, whose sums are narrow, and then scale and add the result in fp32.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/hopper_instructions.cuh"
#include "kernels/gpu/group_table.cuh"
#include "kernels/gpu/pack.h"

namespace blockscale::cuda {
namespace {

constexpr int kDepth = 128;
constexpr int kWarpgroup = 128;
constexpr int kSlabRows = 64;  // Of one multiply.

template <int kConsumerCount, int kSlabCount, int kColumnCount, int kStageCount>
struct Tiling {
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kSlabs = kSlabCount;  // For each consumer.
  static constexpr int kRows = kConsumers * kSlabs * kSlabRows;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = kConsumers == 1 ? 2 : 1;
};

using LargeTiles = Tiling<2, 2, 128, 4>;
using MediumTiles = Tiling<2, 1, 128, 6>;
// For few rows: enough tiles that every multiprocessor reads weights.
using SmallTiles = Tiling<1, 1, 64, 6>;

// Codes, and an fp32 scale for each [128 of K][line], with spare lines for the last tile to read.
struct Operand {
  TensorMap codes;
  const float* scales;
  int64_t scale_pitch;
};

struct Group {
  Operand b;
  int first_row;  // In the A of all groups.
  int rows;
  float alpha;
  MatrixView output;  // With an even row stride.
};

struct Parameters {
  Operand a;
  gpu::GroupTable<Group> groups;
  int columns;
  int steps;  // Along K.
};

template <typename T>
struct alignas(1024) Shared {
  uint8_t a[T::kStages][T::kRows * kDepth];
  uint8_t b[T::kStages][T::kColumns * kDepth];
  // A group begins at any row, and a copy at a multiple of four scales.
  float a_scales[T::kStages][T::kRows + 4];
  float b_scales[T::kStages][T::kColumns];
  uint64_t barriers[2][T::kStages];
};

#if BS_HAS_HOPPER_INSTRUCTIONS

struct Place {
  const Group& group;
  int row;
  int column;
};

// Tiles go down bands of eight, so that those in flight together share their operands in L2.
template <typename T>
BS_DEVICE Place PlaceOf(const Parameters& parameters, int64_t tile) {
  constexpr int kBand = 8;
  const auto& entry = parameters.groups.Find(tile);
  const auto index = static_cast<int>(tile - entry.first_tile);
  const int down = (entry.group.rows + T::kRows - 1) / T::kRows;
  const int band_tiles = kBand * ((parameters.columns + T::kColumns - 1) / T::kColumns);
  const int band_start = index / band_tiles * kBand;
  const int height = Smaller(kBand, down - band_start);
  return {entry.group, (band_start + index % band_tiles % height) * T::kRows,
          index % band_tiles / height * T::kColumns};
}

// Producer and consumers each go round the stages with one of these.
template <typename T>
class Ring {
 public:
  explicit BS_DEVICE Ring(Shared<T>& shared)
      : barriers_(reinterpret_cast<Barrier*>(shared.barriers)) {}

  BS_DEVICE Barrier& full() const { return barriers_[stage]; }
  BS_DEVICE Barrier& empty() const { return barriers_[T::kStages + stage]; }
  BS_DEVICE void Advance() {
    if (++stage < T::kStages) return;
    stage = 0;
    parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;

 private:
  Barrier* barriers_;
};

template <typename T>
BS_DEVICE void Produce(const Parameters& parameters, Shared<T>& shared) {
  constexpr uint32_t kStageBytes = sizeof shared.a[0] + sizeof shared.b[0] +
                                   sizeof shared.a_scales[0] + sizeof shared.b_scales[0];
  const Operand& a = parameters.a;
  Ring<T> ring(shared);
  for (int64_t tile = blockIdx.x; tile < parameters.groups.tiles(); tile += gridDim.x) {
    const Place place = PlaceOf<T>(parameters, tile);
    const Operand& b = place.group.b;
    const int row = place.group.first_row + place.row;
    const float* a_scales = a.scales + (row & ~3);
    const float* b_scales = b.scales + place.column;
    const int64_t b_pitch = b.scale_pitch;
    AcquireTensorMap(b.codes);
    for (int step = 0; step < parameters.steps;
         ++step, ring.Advance(), a_scales += a.scale_pitch, b_scales += b_pitch) {
      Wait(ring.empty(), ring.parity ^ 1);
      ArriveExpecting(ring.full(), kStageBytes);
      CopyBox(shared.a[ring.stage], a.codes, row, step * kDepth, ring.full());
      CopyBox(shared.b[ring.stage], b.codes, place.column, step * kDepth, ring.full());
      CopyBytes(shared.a_scales[ring.stage], a_scales, sizeof shared.a_scales[0], ring.full());
      CopyBytes(shared.b_scales[ring.stage], b_scales, sizeof shared.b_scales[0], ring.full());
    }
  }
}

// Lines of 128 swizzled bytes, with 1024 bytes from each eight to the next.
BS_DEVICE uint64_t DescriptorOf(const uint8_t* lines) {
  return (SharedAddress(lines) & 0x3FFFF) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

// A thread's sums 4j and 4j + 1 are at (row, column + 8j) and the next; 4j + 2 and + 3 are 8 rows
// down.
struct Fragment {
  int row;
  int column;
};

template <DType kDType, int kCount>
BS_DEVICE void StoreSlab(const MatrixView& output, float alpha, Extent extent, Fragment corner,
                         const float (&totals)[kCount]) {
  BS_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    const int row = corner.row + i % 4 * 4;
    const int column = corner.column + i / 4 * 8;
    if (row >= extent.rows || column >= extent.columns) continue;
    const int64_t pair = (row * output.row_stride + column) / 2;
    const float2 values{alpha * totals[i], alpha * totals[i + 1]};
    if constexpr (kDType == DType::kFp32) {
      StoreAt(output.data, pair, values);
    } else {
      StoreAt(output.data, pair, gpu::NarrowPair<kDType>(values));
    }
  }
}

// kOneBScale: every column of a tile has the same scale, which saves a multiply for each sum.
template <typename T, bool kOneBScale>
BS_DEVICE void Consume(const Parameters& parameters, Shared<T>& shared, int consumer) {
  constexpr int kSums = T::kColumns / 2;
  const int thread = static_cast<int>(threadIdx.x) % kWarpgroup;
  const Fragment own{thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2};
  Ring<T> ring(shared);
  float sums[kSums] = {};
  for (int64_t tile = blockIdx.x; tile < parameters.groups.tiles(); tile += gridDim.x) {
    const int scale_row = PlaceOf<T>(parameters, tile).group.first_row % 4 + own.row;
    float totals[T::kSlabs][kSums] = {};
    for (int step = 0; step < parameters.steps; ++step, ring.Advance()) {
      Wait(ring.full(), ring.parity);
      const float* const b_scales = shared.b_scales[ring.stage];
      BS_UNROLL
      for (int slab = 0; slab < T::kSlabs; ++slab) {
        const int slab_row = (consumer * T::kSlabs + slab) * kSlabRows;
        const float* const a_scales = shared.a_scales[ring.stage] + slab_row + scale_row;
        const float b_scale = kOneBScale ? b_scales[0] : 1;
        const float row_scales[] = {a_scales[0] * b_scale, a_scales[8] * b_scale};
        const uint64_t a = DescriptorOf(shared.a[ring.stage] + slab_row * kDepth);
        const uint64_t b = DescriptorOf(shared.b[ring.stage]);
        BeginMultiplies(sums);
        BS_UNROLL
        for (int k = 0; k < kDepth; k += 32) StartMultiply(sums, a + (k >> 4), b + (k >> 4), k);
        AwaitMultiplies(sums);
        BS_UNROLL
        for (int i = 0; i < kSums; ++i) {
          const float sum =
              kOneBScale ? sums[i] : sums[i] * b_scales[own.column + i / 4 * 8 + i % 2];
          totals[slab][i] = fmaf(sum, row_scales[i % 4 / 2], totals[slab][i]);
        }
      }
      OrderBeforeCopies();  // The scales came by ordinary loads.
      __syncwarp();
      if (thread % 32 == 0) Arrive(ring.empty());
    }

    const Place place = PlaceOf<T>(parameters, tile);
    const MatrixView output = place.group.output;
    const float alpha = place.group.alpha;
    const Extent extent{place.group.rows, parameters.columns};
    BS_UNROLL
    for (int slab = 0; slab < T::kSlabs; ++slab) {
      const Fragment corner{place.row + (consumer * T::kSlabs + slab) * kSlabRows + own.row,
                            place.column + own.column};
      if (output.dtype == DType::kBf16)
        StoreSlab<DType::kBf16>(output, alpha, extent, corner, totals[slab]);
      if (output.dtype == DType::kFp16)
        StoreSlab<DType::kFp16>(output, alpha, extent, corner, totals[slab]);
      if (output.dtype == DType::kFp32)
        StoreSlab<DType::kFp32>(output, alpha, extent, corner, totals[slab]);
    }
  }
}

#endif

template <typename T, bool kOneBScale>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerMultiprocessor)
    HopperKernel([[maybe_unused]] BS_KERNEL_PARAMETER Parameters parameters) {
#if BS_HAS_HOPPER_INSTRUCTIONS
  uint8_t* const memory = gpu::DynamicSharedMemory();
  auto& shared =
      *reinterpret_cast<Shared<T>*>(memory + (-SharedAddress(memory) & (alignof(Shared<T>) - 1)));
  if (threadIdx.x == 0) {
    Ring<T> ring(shared);
    for (int i = 0; i < T::kStages; ++i, ring.Advance()) {
      Initialize(ring.full(), 1);
      Initialize(ring.empty(), T::kConsumers * kWarpgroup / 32);
    }
    OrderBeforeCopies();
  }
  __syncthreads();
  // The shuffle tells the compiler that a whole warp takes one branch.
  const int warpgroup = __shfl_sync(0xFFFFFFFF, static_cast<int>(threadIdx.x) / kWarpgroup, 0);
  if (warpgroup == T::kConsumers) {
    if constexpr (T::kConsumers > 1) ShrinkRegisters<40>();
    if (threadIdx.x % kWarpgroup == 0) Produce(parameters, shared);
  } else {
    if constexpr (T::kConsumers > 1) GrowRegisters<232>();
    Consume<T, kOneBScale>(parameters, shared, warpgroup);
  }
#endif
}

absl::StatusOr<Operand> Prepare(gpu::Packer& packer, const GemmOperand& operand, int box_lines) {
  Operand prepared{};
  prepared.scale_pitch = RoundUp(operand.lines, 4) + LargeTiles::kRows + 4;
  ScaleMap map;
  map.type = ScaleType::kFp32;
  map.row.high_stride = 1;
  map.column.high_stride = prepared.scale_pitch;
  BS_ASSIGN_OR_RETURN(const uint8_t* const scales,
                      packer.Scales(operand, "lines", map,
                                    CeilDiv(operand.depth, kDepth) * prepared.scale_pitch * 4));
  prepared.scales = reinterpret_cast<const float*>(scales);
  BS_ASSIGN_OR_RETURN(const gpu::PackedLines codes,
                      packer.Codes(operand, {operand.lines, operand.depth}));
  if (MakeTensorMap(codes.data, operand.lines, operand.depth, codes.pitch, box_lines,
                    prepared.codes))
    return prepared;
  return absl::UnimplementedError("the driver cannot make a tensor map of this operand");
}

template <typename T>
int64_t TileCount(int64_t rows, int64_t columns) {
  return CeilDiv(rows, T::kRows) * CeilDiv(columns, T::kColumns);
}

template <typename T>
absl::Status Multiply(gpu::GpuStream& stream, const GemmArgs& args) {
  gpu::Packer packer(stream, *args.workspace);
  const GemmOperand a = args.whole_a();
  const int64_t columns = args.any().b.lines;
  std::vector<gpu::Packer::Target> targets;
  std::vector<Group> groups;
  bool one_b_scale = true;
  for (const GemmGroup& group : args.groups) {
    BS_ASSIGN_OR_RETURN(const Operand b, Prepare(packer, group.b, T::kColumns));
    BS_ASSIGN_OR_RETURN(const auto target,
                        packer.TargetOf(group, {group.a.lines, RoundUp(columns, 2)}, true));
    targets.push_back(target);
    groups.push_back({b, static_cast<int>(group.a.first_line - a.first_line),
                      static_cast<int>(group.a.lines), target.alpha, target.matrix});
    one_b_scale = one_b_scale && group.b.recipe.block == Block::k128x128 &&
                  group.b.first_line % T::kColumns == 0;
  }
  Parameters parameters{.columns = static_cast<int>(columns),
                        .steps = static_cast<int>(CeilDiv(a.depth, kDepth))};
  BS_ASSIGN_OR_RETURN(parameters.a, Prepare(packer, a, T::kRows));
  BS_ASSIGN_OR_RETURN(
      parameters.groups,
      gpu::GroupTable<Group>::Of(stream, *args.workspace, groups, [&](const Group& group) {
        return TileCount<T>(group.rows, columns);
      }));
  const int64_t blocks = Smaller<int64_t>(parameters.groups.tiles(),
                                          stream.multiprocessors() * T::kBlocksPerMultiprocessor);
  BS_RETURN_IF_ERROR(
      gpu::Launch(stream, one_b_scale ? HopperKernel<T, true> : HopperKernel<T, false>, blocks,
                  parameters, sizeof(Shared<T>) + alignof(Shared<T>), T::kThreads));
  for (size_t i = 0; i < targets.size(); ++i)
    BS_RETURN_IF_ERROR(packer.Finish(args.groups[i], targets[i]));
  return absl::OkStatus();
}

// The rows that the busiest multiprocessor computes, empty ones included.
template <typename T>
int64_t RowsOfBusiest(const GemmArgs& args, int multiprocessors) {
  int64_t tiles = 0;
  for (const GemmGroup& group : args.groups) tiles += TileCount<T>(group.a.lines, group.b.lines);
  return CeilDiv(tiles, multiprocessors) * T::kRows;
}

}  // namespace

bool SuitsHopperGemm(const GemmArgs& args) {
  constexpr int64_t kLargest = 1 << 21;  // Keeps tile numbers and coordinates within 32 bits.
  const auto suits = [](const GemmOperand& operand) {
    return operand.quantized && operand.recipe.format == Format::kFp8Block &&
           operand.recipe.element == Element::kE4M3 && operand.lines <= kLargest &&
           operand.depth > 0 && operand.depth <= kLargest;
  };
  return suits(args.whole_a()) && suits(args.any().b);
}

absl::Status HopperGemm(Stream& stream, const GemmArgs& args) {
  auto& gpu = static_cast<gpu::GpuStream&>(stream);
  const int64_t medium = RowsOfBusiest<MediumTiles>(args, gpu.multiprocessors());
  if (args.most_rows() <= SmallTiles::kRows) return Multiply<SmallTiles>(gpu, args);
  // Large tiles read a quarter less for each product, which is worth a little idleness.
  const bool large = 10 * RowsOfBusiest<LargeTiles>(args, gpu.multiprocessors()) <= 11 * medium;
  return large ? Multiply<LargeTiles>(gpu, args) : Multiply<MediumTiles>(gpu, args);
}

}  // namespace blockscale::cuda
