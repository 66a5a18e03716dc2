// The GEMM kernels that pad and repack their operands for cuBLASLt, one product for each group.
#include "kernels/cuda/cublaslt.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/format/scale_layout.h"
#include "kernels/gpu/pack.h"

namespace blockscale::cuda {
namespace {

using gpu::Packer;

// Gives one operand, padded to `padded`, as cuBLASLt takes it.
using Prepare = std::function<absl::StatusOr<LtMatrix>(Packer&, const GemmOperand& operand,
                                                       const GemmGroup&, Extent padded)>;

LtType TypeOf(DType dtype) { return static_cast<LtType>(dtype); }

LtType TypeOf(Element element) {
  if (element == Element::kE2M1) return LtType::kE2M1;
  return element == Element::kE4M3 ? LtType::kE4M3 : LtType::kE5M2;
}

// A group that is declined after others were written does no harm: the next kernel writes them all.
absl::Status Multiply(Extent multiple, const Prepare& prepare, Stream& stream,
                      const GemmArgs& args) {
  Packer packer(stream, *args.workspace);
  BS_ASSIGN_OR_RETURN(uint8_t* const workspace, args.workspace->Scratch(kLtWorkspaceBytes));
  for (const GemmGroup& group : args.groups) {
    // A row of FP4 needs 32 elements to fill 16 bytes.
    LtProduct product{RoundUp(group.a.lines, multiple.rows),
                      RoundUp(group.b.lines, multiple.columns), RoundUp(group.a.depth, 32)};
    BS_ASSIGN_OR_RETURN(product.a, prepare(packer, group.a, group, {product.m, product.k}));
    BS_ASSIGN_OR_RETURN(product.b, prepare(packer, group.b, group, {product.n, product.k}));
    // From bf16 or fp32 operands, the library writes only their own type or fp32.
    const DType dtype = group.epilogue.output.dtype;
    const bool writes_dtype = product.a.scaling != LtScales::kNone || dtype == DType::kFp32 ||
                              TypeOf(dtype) == product.a.type;
    BS_ASSIGN_OR_RETURN(const Packer::Target target,
                        packer.TargetOf(group, {product.m, product.n}, writes_dtype));
    const MatrixView& output = target.matrix;
    product.alpha = target.alpha;
    product.d = {TypeOf(output.dtype), output.data, output.row_stride * SizeOf(output.dtype)};
    BS_RETURN_IF_ERROR(LtMultiply(stream, product, workspace));
    BS_RETURN_IF_ERROR(packer.Finish(group, target));
  }
  return absl::OkStatus();
}

// What M and N are padded to for the FP8 and FP4 modes.
constexpr Extent kNarrowMultiple{8, 16};

bool HasOwnSquares(const GemmOperand& operand) {
  return operand.recipe.block == Block::k128x128 && operand.first_line % 128 == 0;
}

absl::StatusOr<LtMatrix> AsItIs(Packer& packer, const GemmOperand& operand, const GemmGroup& group,
                                Extent padded) {
  Recipe wanted = operand.recipe;
  LtScales scaling = wanted.format == Format::kNvfp4 ? LtScales::kE4M3Per16 : LtScales::kE8M0Per32;
  wanted.scale_layout = ScaleLayout::kSwizzled;
  if (wanted.format == Format::kFp8Block) {
    // Only one operand may have square blocks; the other's scales are repeated on each line.
    const bool square = HasOwnSquares(operand) && (&operand == &group.b || !HasOwnSquares(group.b));
    scaling = square ? LtScales::kFp32PerSquare : LtScales::kFp32Per128;
    wanted.block = square ? Block::k128x128 : Block::k1x128;
    wanted.scale_layout = ScaleLayout::kHopper;
  }
  const ScaleGeometry geometry =
      ScaleGeometryOf(wanted, Direction::kRowwise, padded.rows, padded.columns);
  const int64_t bytes = geometry.padded.rows * geometry.padded.columns * SizeOf(geometry.map.type);
  BS_ASSIGN_OR_RETURN(const uint8_t* const scales,
                      packer.Scales(operand, "cublaslt", geometry.map, bytes));
  BS_ASSIGN_OR_RETURN(const gpu::PackedLines codes, packer.Codes(operand, padded));
  return LtMatrix{TypeOf(wanted.element), codes.data, codes.pitch, scaling, scales};
}

absl::StatusOr<LtMatrix> Rebased(Packer& packer, const GemmOperand& operand, const GemmGroup&,
                                 Extent padded) {
  BS_ASSIGN_OR_RETURN(const Packer::Rebased rebased, packer.Rebase(operand, padded));
  return LtMatrix{TypeOf(operand.recipe.element), rebased.codes.data, rebased.codes.pitch,
                  LtScales::kFp32Per128, rebased.scales};
}

using ExactnessCheck = absl::StatusOr<bool> (Packer::*)(const GemmOperand&);

absl::Status MultiplyIfExact(ExactnessCheck check, Extent multiple, const Prepare& prepare,
                             Stream& stream, const GemmArgs& args) {
  Packer packer(stream, *args.workspace);
  // The weights go first: if they are resident, their answer is known already.
  for (const auto operand : {&GemmGroup::b, &GemmGroup::a}) {
    for (const GemmGroup& group : args.groups) {
      BS_ASSIGN_OR_RETURN(const bool exact, (packer.*check)(group.*operand));
      if (!exact) return absl::UnimplementedError("repacking would lose bits");
    }
  }
  return Multiply(multiple, prepare, stream, args);
}

absl::StatusOr<LtMatrix> Widened(DType dtype, Packer& packer, const GemmOperand& operand,
                                 const GemmGroup&, Extent padded) {
  BS_ASSIGN_OR_RETURN(const gpu::PackedLines values, packer.Values(operand, dtype, padded));
  return LtMatrix{TypeOf(dtype), values.data, values.pitch};
}

// Whether both operands are of `format`, in elements that cuBLASLt multiplies.
bool BothAre(Format format, const GemmArgs& args) {
  const GemmGroup& group = args.any();
  const Recipe& a = group.a.recipe;
  const Recipe& b = group.b.recipe;
  if (!group.a.quantized || a.format != format || b.format != format || group.a.depth == 0)
    return false;
  if (SpecOf(a.element).unsigned_zero || SpecOf(b.element).unsigned_zero) return false;
  return a.element != Element::kE5M2 || b.element != Element::kE5M2;
}

}  // namespace

void AddCublasLtKernels(Backend& backend, int major) {
  const auto add = [&](const char* name, Accumulator accumulator, auto run, auto accepts) {
    backend.kernels<GemmArgs>().emplace_back(name, run, accepts).accumulator = accumulator;
  };
  if (major >= 9) {
    add("cublaslt-native", Accumulator::kNarrowPer128,
        std::bind_front(Multiply, kNarrowMultiple, AsItIs), [major](const GemmArgs& args) {
          return major == 9 ? BothAre(Format::kFp8Block, args)
                            : BothAre(Format::kMxfp8, args) || BothAre(Format::kNvfp4, args);
        });
    backend.kernels<GemmArgs>().back().scales_natively = true;
  }
  if (major == 9) {
    add("cublaslt-rebased", Accumulator::kNarrowPer128,
        std::bind_front(MultiplyIfExact, &Packer::RebasesExactly, kNarrowMultiple, Rebased),
        std::bind_front(BothAre, Format::kMxfp8));
  }
  add("cublaslt-bf16", Accumulator::kFp32AnyOrder,
      std::bind_front(MultiplyIfExact, &Packer::WidensExactly, Extent{1, 1},
                      std::bind_front(Widened, DType::kBf16)),
      [](const GemmArgs& args) {
        return args.any().a.depth != 0 && gpu::IsExactInBf16(args.any().a) &&
               gpu::IsExactInBf16(args.any().b);
      });
  add("cublaslt-fp32", Accumulator::kFp32AnyOrder,
      std::bind_front(Multiply, Extent{1, 1}, std::bind_front(Widened, DType::kFp32)),
      [](const GemmArgs& args) { return args.any().a.depth != 0; });
}

}  // namespace blockscale::cuda
