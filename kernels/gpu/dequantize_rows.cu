// Rowwise dequantization. A thread takes 8 elements, so that a wave's 16-bit stores are contiguous.
#include "kernels/gpu/launch.cuh"
#include "kernels/gpu/words.cuh"

namespace blockscale::gpu {
namespace {

constexpr int kLength = 8;
constexpr int kPiecesPerThread = 4;

struct Parameters {
  DequantizeArgs args;
  ElementSpec spec;
  RowPieces pieces;
  Casts casts;
};

template <bool kFp4>
using PieceCodes = Words<kFp4 ? 1 : 2>;

template <Element kElement, typename Codes>
BS_DEVICE void DecodeInHardware(const Codes& codes, float (&values)[kLength]) {
  constexpr int kBits = 8 / CodesPerByte(kElement);
  BS_UNROLL
  for (int i = 0; i < kLength; i += 2) {
    const float2 pair = DecodePair<kElement>(codes.at[i * kBits / 32] >> (i * kBits % 32));
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

// REQUIRES: every code is finite.
template <bool kFp4>
BS_DEVICE void DecodeFinite(const Parameters& parameters, const PieceCodes<kFp4>& codes,
                            float (&values)[kLength]) {
  const Element element = parameters.args.recipe.element;
  if (parameters.casts == Casts::kHardware && ConvertsInHardware(element)) {
    if constexpr (kFp4) {
      return DecodeInHardware<Element::kE2M1>(codes, values);
    } else {
      if (IsE4M3(element)) return DecodeInHardware<Element::kE4M3>(codes, values);
      return DecodeInHardware<Element::kE5M2>(codes, values);
    }
  }
  // Laid over a float's low exponent bits, a code is its value times a power of two, subnormals
  // too.
  constexpr int kBits = kFp4 ? 4 : 8;
  const ElementSpec& spec = parameters.spec;
  const uint32_t mask = 0x80000000 | ((spec.sign_bit - 1) << (23 - spec.mantissa_bits));
  const float rebias = FloatOf((254 - spec.bias) << 23);
  BS_UNROLL
  for (int i = 0; i < kLength; ++i) {
    const auto on_top =
        static_cast<int32_t>(codes.at[i * kBits / 32] << (32 - kBits - i * kBits % 32));
    values[i] = FloatOf((on_top >> (9 + spec.mantissa_bits - kBits)) & mask) * rebias;
  }
}

template <DType kDType, bool kFp4>
BS_DEVICE void DequantizePiece(const Parameters& parameters, RowPieces::Place place,
                               const PieceCodes<kFp4>& codes, float factor) {
  const DequantizeArgs& args = parameters.args;
  const int64_t count = args.plane.length - place.column;
  uint8_t* const output =
      args.output.data + (place.row * args.output.row_stride + place.column) * SizeOf(kDType);
  bool finite = IsFinite(factor);
  if constexpr (!kFp4) {
    finite = finite && !HasNonFinite(parameters.spec, codes.at[0]) &&
             !HasNonFinite(parameters.spec, codes.at[1]);
  }
  if (!finite) {
    BS_KEEP_LOOP
    for (int i = 0; i < kLength && i < count; ++i) {
      const uint32_t code = CodeAt(args.recipe.element, args.plane, place.row, place.column + i);
      StoreValue(kDType, output, i, Decode(parameters.spec, code) * factor);
    }
    return;
  }
  float values[kLength];
  DecodeFinite<kFp4>(parameters, codes, values);
  Elements<kDType, kLength> elements;
  BS_UNROLL
  for (int i = 0; i < kLength; i += 2) {
    const float2 pair{values[i] * factor, values[i + 1] * factor};
    if constexpr (kDType == DType::kFp32) {
      elements.at[i] = BitsOf(pair.x);
      elements.at[i + 1] = BitsOf(pair.y);
    } else {
      elements.at[i / 2] = NarrowPair<kDType>(pair);
    }
  }
  elements.template Store<typename decltype(elements)::Unit>(output, count * SizeOf(kDType));
}

template <DType kDType, bool kFp4>
__global__ void __launch_bounds__(kThreads, 4)
    DequantizeRowsKernel(BS_KERNEL_PARAMETER Parameters parameters) {
  const Recipe& recipe = parameters.args.recipe;
  const Plane& plane = parameters.args.plane;
  const uint32_t first_piece = blockIdx.x * (kThreads * kPiecesPerThread) + threadIdx.x;

  // Every load is issued before any is used. Threads past the end reload the last piece.
  RowPieces::Place places[kPiecesPerThread];
  PieceCodes<kFp4> codes[kPiecesPerThread];
  uint32_t scales[kPiecesPerThread];
  float globals[kPiecesPerThread];
  BS_UNROLL
  for (int i = 0; i < kPiecesPerThread; ++i) {
    places[i] =
        parameters.pieces.At(Smaller(first_piece + i * kThreads, parameters.pieces.count() - 1));
    const auto [row, column] = places[i];
    constexpr int kShift = kFp4 ? 1 : 0;
    codes[i].template Load<uint8_t>(plane.data, row * plane.pitch + (column >> kShift),
                                    (plane.length - column + kShift) >> kShift);
    scales[i] = LoadScale(plane.map, plane.scales,
                          ScaleIndex(plane.map, row, column >> BlockShift(recipe.block)));
    globals[i] = kFp4 ? GlobalScaleAt(recipe, plane, row) : 1;
  }
  BS_UNROLL
  for (int i = 0; i < kPiecesPerThread; ++i) {
    if (first_piece + i * kThreads >= parameters.pieces.count()) return;
    const float factor =
        DequantizeFactor(recipe, DecodeScale(recipe.format, scales[i]), globals[i]);
    DequantizePiece<kDType, kFp4>(parameters, places[i], codes[i], factor);
  }
}

}  // namespace

absl::Status DequantizeRows(Casts casts, Stream& stream, const DequantizeArgs& args) {
  const Parameters parameters{args, SpecOf(args.recipe.element),
                              RowPieces(args.output, kLength, kLength), casts};
  const bool fp4 = args.recipe.element == Element::kE2M1;
  return WithDType(args.output.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    return Launch(
        stream, fp4 ? DequantizeRowsKernel<kDType, true> : DequantizeRowsKernel<kDType, false>,
        CeilDiv(parameters.pieces.count(), int64_t{kThreads} * kPiecesPerThread), parameters);
  });
}

}  // namespace blockscale::gpu
