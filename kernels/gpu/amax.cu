// The amax kernels. Non-negative floats order as their bits do, so maxima are integer atomics.
#include "kernels/gpu/runs.cuh"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kLoadsInFlight = 4;

struct RowParameters {
  AmaxArgs args;
  RowPieces chunks;
};

// Every thread must call it.
BS_DEVICE void RaiseFromWave(float* maximum, float value) {
  const uint32_t bits = MaxOverLanes(BitsOf(value), warpSize);
  if (threadIdx.x % warpSize == 0) atomicMax(reinterpret_cast<uint32_t*>(maximum), bits);
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    AmaxRowsKernel(BS_KERNEL_PARAMETER RowParameters parameters) {
  constexpr int kLength = 16 / SizeOf(kDType);
  const AmaxArgs& args = parameters.args;
  const uint32_t count = parameters.chunks.count();
  float amax = 0;
  for (uint32_t first = blockIdx.x * (kThreads * kLoadsInFlight) + threadIdx.x; first < count;
       first += gridDim.x * (kThreads * kLoadsInFlight)) {
    Elements<kDType, kLength> chunks[kLoadsInFlight];
    BS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const RowPieces::Place place = parameters.chunks.At(Smaller(first + i * kThreads, count - 1));
      chunks[i].LoadFrom(args.input, place.row, place.column);
    }
    BS_UNROLL
    for (const auto& chunk : chunks) {
      amax = Larger(amax, AmaxOf<kLength>(chunk, chunk.LargestMagnitude(), args.recipe.non_finite,
                                          true, args.non_finite));
    }
  }
  RaiseFromWave(args.maxima, amax);
}

__global__ void __launch_bounds__(kThreads) AmaxRunsKernel(BS_KERNEL_PARAMETER AmaxArgs args) {
  const Recipe& recipe = args.recipe;
  const MatrixView& input = args.input;
  const bool rowwise = args.direction == Direction::kRowwise;
  float overall = 0;
  ForEachRun(args.direction, rowwise ? input.rows : input.columns,
             rowwise ? input.columns : input.rows, [&](int64_t line, int64_t first) {
               float run[kRunLength];
               LoadRun(recipe, input, args.direction, line, first, run);
               const float amax =
                   AmaxOf<kRunLength>(run, LargestMagnitude(run), recipe.non_finite,
                                      args.scope != AmaxScope::kBlock, args.non_finite);
               overall = Larger(overall, amax);
               if (args.scope == AmaxScope::kTensor) return;
               const int64_t cell =
                   AmaxIndex(recipe.block, args.direction, args.scope, input.columns, line, first);
               atomicMax(reinterpret_cast<uint32_t*>(args.maxima + cell), BitsOf(amax));
             });
  if (args.scope == AmaxScope::kTensor) RaiseFromWave(args.maxima, overall);
}

__global__ void __launch_bounds__(kThreads) GlobalScaleKernel(BS_KERNEL_PARAMETER AmaxArgs args) {
  for (int64_t i = ThreadInGrid(); i < args.count; i += ThreadsInGrid()) {
    args.maxima[i] = GlobalScaleOf(args.recipe, args.input.dtype, args.maxima[i]);
  }
}

absl::Status ToGlobalScales(Stream& stream, const AmaxArgs& args) {
  if (!args.as_global_scale || StoresAmax(args.recipe)) return absl::OkStatus();
  return Launch(stream, GlobalScaleKernel, StridingBlocks(stream, args.count), args);
}

}  // namespace

absl::Status AmaxRows(Stream& stream, const AmaxArgs& args) {
  const auto length = static_cast<int>(16 / SizeOf(args.input.dtype));
  const RowParameters parameters{args, RowPieces(args.input, length, length)};
  const int64_t blocks = StridingBlocks(stream, CeilDiv(parameters.chunks.count(), kLoadsInFlight));
  BS_RETURN_IF_ERROR(WithDType(args.input.dtype, [&](auto dtype) {
    return Launch(stream, AmaxRowsKernel<decltype(dtype)::value>, blocks, parameters);
  }));
  return ToGlobalScales(stream, args);
}

absl::Status AmaxRuns(Stream& stream, const AmaxArgs& args) {
  const int64_t blocks = BlocksForRuns(stream, args.input.rows, args.input.columns);
  BS_RETURN_IF_ERROR(Launch(stream, AmaxRunsKernel, blocks, args));
  return ToGlobalScales(stream, args);
}

}  // namespace blockscale::gpu
