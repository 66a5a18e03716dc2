// The portable GEMM: any pair of formats, widened to fp32 in shared memory and multiplied without
// matrix units.
#include "kernels/gpu/launch.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kTile = 64;
constexpr int kDepth = 2 * kRunLength;
constexpr int kPerThread = 4;  // Each thread sums a square of this side.
static_assert(2 * kTile * kDepth / kRunLength == kThreads, "each thread widens one run");
static_assert(kTile * kTile == kThreads * kPerThread * kPerThread);

using Panel = float[kDepth][kTile];

// Zero outside the plane.
BS_DEVICE void WidenRun(const GemmOperand& operand, int64_t first_line, int64_t first_element,
                        int run, Panel& panel) {
  const Plane& plane = operand.plane;
  const ElementSpec spec = SpecOf(operand.recipe.element);
  const int64_t line = first_line + run % kTile;
  const int offset = run / kTile * kRunLength;
  const int64_t first = first_element + offset;
  const int64_t count = line < plane.lines ? plane.length - first : 0;
  const float factor = count > 0 ? FactorAt(operand.recipe, plane, line, first) : 0;
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    panel[offset + i][run % kTile] =
        i < count ? Decode(spec, CodeAt(operand.recipe.element, plane, line, first + i)) * factor
                  : 0;
  }
}

__global__ void __launch_bounds__(kThreads) GemmTilesKernel(BS_KERNEL_PARAMETER GemmArgs args) {
  __shared__ __align__(16) Panel panels[2];
  const MatrixView& output = args.output;
  const int64_t across = CeilDiv(output.columns, kTile);
  const Extent corner{blockIdx.x / across * kTile, blockIdx.x % across * kTile};
  const auto thread = static_cast<int>(threadIdx.x);
  const int row = thread / (kTile / kPerThread) * kPerThread;
  const int column = thread % (kTile / kPerThread) * kPerThread;
  const bool widens_a = thread < kThreads / 2;

  float totals[kPerThread][kPerThread] = {};
  for (int64_t first = 0; first < args.a.plane.length; first += kDepth) {
    WidenRun(widens_a ? args.a : args.b, widens_a ? corner.rows : corner.columns, first,
             thread % (kThreads / 2), panels[widens_a ? 0 : 1]);
    __syncthreads();
    // Summing each panel from zero keeps the error of a long K near that of a short one.
    float sums[kPerThread][kPerThread] = {};
    BS_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      BS_UNROLL
      for (int i = 0; i < kPerThread * kPerThread; ++i) {
        float& sum = sums[i / kPerThread][i % kPerThread];
        sum = fmaf(panels[0][k][row + i / kPerThread], panels[1][k][column + i % kPerThread], sum);
      }
    }
    BS_UNROLL
    for (int i = 0; i < kPerThread * kPerThread; ++i) {
      totals[i / kPerThread][i % kPerThread] += sums[i / kPerThread][i % kPerThread];
    }
    __syncthreads();
  }
  BS_UNROLL
  for (int i = 0; i < kPerThread * kPerThread; ++i) {
    const int64_t m = corner.rows + row + i / kPerThread;
    const int64_t n = corner.columns + column + i % kPerThread;
    if (m >= output.rows || n >= output.columns) continue;
    StoreValue(output.dtype, output.data, m * output.row_stride + n,
               totals[i / kPerThread][i % kPerThread]);
  }
}

}  // namespace

absl::Status GemmTiles(Stream& stream, const GemmArgs& args) {
  return Launch(stream, GemmTilesKernel,
                CeilDiv(args.output.rows, kTile) * CeilDiv(args.output.columns, kTile), args);
}

}  // namespace blockscale::gpu
