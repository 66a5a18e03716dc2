// The operations whose whole logic is a per-run function that the CPU back ends share.
#include "kernels/gpu/runs.cuh"

namespace blockscale::gpu {
namespace {

__global__ void __launch_bounds__(kThreads)
    DequantizeRunsKernel(BS_KERNEL_PARAMETER DequantizeArgs args) {
  ForEachRun(args.plane.direction, args.plane.lines, args.plane.length,
             [&](int64_t line, int64_t first) {
               const DequantizeArgs& now = InPlace(args);
               DequantizeRun(now.recipe, now.plane, line, first, now.output);
             });
}

__global__ void __launch_bounds__(kThreads) MergeKernel(BS_KERNEL_PARAMETER MergeArgs args) {
  const Plane& piece = args.piece;
  ForEachRun(piece.untransposed ? Direction::kColumnwise : Direction::kRowwise, piece.lines,
             piece.length, [&](int64_t line, int64_t first) {
               if (!MergeRun(InPlace(args), line, first)) *args.conflict = 1;
             });
}

__global__ void __launch_bounds__(kThreads) MeasureKernel(BS_KERNEL_PARAMETER MeasureArgs args) {
  ErrorStats stats;
  ForEachRun(args.plane.direction, args.plane.lines, args.plane.length,
             [&](int64_t line, int64_t first) {
               const MeasureArgs& now = InPlace(args);
               MeasureRun(now.recipe, now.input, now.plane, line, first, stats);
             });
  for (int mask = warpSize / 2; mask > 0; mask /= 2) {
    Accumulate(stats, {ShuffleXor(stats.signal_energy, mask), ShuffleXor(stats.error_energy, mask),
                       ShuffleXor(stats.largest_error, mask), ShuffleXor(stats.saturated, mask),
                       ShuffleXor(stats.underflowed, mask)});
  }
  if (threadIdx.x % warpSize != 0) return;
  using Word = unsigned long long;  // NOLINT(google-runtime-int): the type of 64-bit atomics.
  Word largest_bits = 0;            // Non-negative doubles order as their bits do.
  memcpy(&largest_bits, &stats.largest_error, sizeof largest_bits);
  atomicAdd(&args.stats->signal_energy, stats.signal_energy);
  atomicAdd(&args.stats->error_energy, stats.error_energy);
  atomicMax(reinterpret_cast<Word*>(&args.stats->largest_error), largest_bits);
  atomicAdd(reinterpret_cast<Word*>(&args.stats->saturated), static_cast<Word>(stats.saturated));
  atomicAdd(reinterpret_cast<Word*>(&args.stats->underflowed),
            static_cast<Word>(stats.underflowed));
}

}  // namespace

absl::Status DequantizeRuns(Stream& stream, const DequantizeArgs& args) {
  return Launch(stream, DequantizeRunsKernel,
                BlocksForRuns(stream, args.plane.lines, args.plane.length), args);
}

absl::Status MergeRuns(Stream& stream, const MergeArgs& args) {
  return Launch(stream, MergeKernel, BlocksForRuns(stream, args.piece.lines, args.piece.length),
                args);
}

absl::Status MeasureRuns(Stream& stream, const MeasureArgs& args) {
  return Launch(stream, MeasureKernel, BlocksForRuns(stream, args.plane.lines, args.plane.length),
                args);
}

}  // namespace blockscale::gpu
