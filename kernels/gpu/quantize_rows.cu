// Rowwise quantization in registers. A thread holds a run of 16 and neighbouring lanes hold the
// rest of its block, so the input is read once and nothing passes through shared memory.
#include "kernels/gpu/encode.cuh"
#include "kernels/gpu/launch.cuh"

namespace blockscale::gpu {
namespace {

// Each thread has 64 bytes of loads in flight before it uses any.
template <DType kDType>
// NOLINTNEXTLINE(google-readability-casting): it takes the substituted parameter for a cast.
constexpr int kRunsPerThread = 64 / (kRunLength * SizeOf(kDType));

struct Parameters {
  QuantizeArgs args;
  ScaleContext context;
  RowPieces runs;
  Casts casts;
};

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 4)
    QuantizeRowsKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  constexpr int kRuns = kRunsPerThread<kDType>;
  const uint32_t first_run = blockIdx.x * (kThreads * kRuns) + threadIdx.x;

  Elements<kDType, kRunLength> loaded[kRuns];
  BS_UNROLL
  for (int i = 0; i < kRuns; ++i) {
    const RowPieces::Place place = parameters.runs.At(first_run + i * kThreads);
    loaded[i].LoadFrom(parameters.args.input, place.row, place.column);
  }

  ScaleContext context = parameters.context;
  if (const Recipe& recipe = parameters.args.recipe; recipe.global_scale == GlobalScale::kTensor)
    SetGlobalScale(recipe, *parameters.args.rowwise.plane.global_scale, context);
  BS_UNROLL
  for (int i = 0; i < kRuns; ++i) {
    const QuantizeArgs& args = InPlace(parameters).args;
    const Recipe& recipe = args.recipe;
    const Plane& plane = args.rowwise.plane;
    const float largest = loaded[i].LargestMagnitude();
    const float own =
        AmaxOf<kRunLength>(loaded[i], largest, recipe.non_finite, false, args.non_finite);
    const float amax = FloatOf(MaxOverLanes(BitsOf(own), BlockLength(recipe.block) / kRunLength));
    const auto [row, column] = parameters.runs.At(first_run + i * kThreads);
    if (row >= plane.lines || column >= plane.length) continue;

    if (recipe.global_scale == GlobalScale::kRow)
      SetGlobalScale(recipe, plane.global_scale[row], context);
    const BlockScale scale = ScaleOf(recipe.scale_rule, context, amax);
    StoreRunScale(recipe.block, plane, row, column, scale.stored);
    Run run;
    BS_UNROLL
    for (int j = 0; j < kRunLength; ++j) run[j] = loaded[i][j];
    const bool no_nan = ScaleRun(recipe, scale.factor, IsFinite(largest), run);
    StoreRun(recipe.element, plane, row, column,
             EncodeRun(recipe.element, context.element, parameters.casts, no_nan, run));
  }
}

}  // namespace

absl::Status QuantizeRows(Casts casts, Stream& stream, const QuantizeArgs& args) {
  const Parameters parameters{args, MakeScaleContext(args.recipe, args.input.dtype, 1),
                              RowPieces(args.input, kRunLength, BlockLength(args.recipe.block)),
                              casts};
  return WithDType(args.input.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    const int64_t blocks =
        CeilDiv(parameters.runs.count(), int64_t{kThreads} * kRunsPerThread<kDType>);
    return Launch(stream, QuantizeRowsKernel<kDType>, blocks, parameters);
  });
}

}  // namespace blockscale::gpu
