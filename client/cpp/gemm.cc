// Gemm in bands of both operands. Where K is cut too, the partial products are summed here in fp32.
#include "client/cpp/connection.h"

namespace blockscale {
namespace {

struct Cut {
  int64_t m;
  int64_t n;
  int64_t k;
};

// Each operand is sent once for each band of the other, so M and N stay as large as a reply allows
// and K is cut to fit the request.
Cut ChooseCut(const TensorSpec& a, const TensorSpec& b, int64_t limit) {
  const Extent a_unit = BandAlignment(a.recipe.value());
  const Extent b_unit = BandAlignment(b.recipe.value());
  const Cut unit{a_unit.rows, b_unit.rows, Larger(a_unit.columns, b_unit.columns)};
  Cut cut{a.extent().rows, b.extent().rows, a.extent().columns};
  const auto halve = [](int64_t& size, int64_t multiple) {
    if (size <= multiple) return false;
    size = RoundUp(CeilDiv(size, 2), multiple);
    return true;
  };
  const auto halve_output = [&] {
    return cut.m > cut.n ? halve(cut.m, unit.m) || halve(cut.n, unit.n)
                         : halve(cut.n, unit.n) || halve(cut.m, unit.m);
  };
  while (cut.m * cut.n * SizeOf(DType::kFp32) > limit && halve_output()) {
  }
  while (a.WithExtent({cut.m, cut.k}).TotalBytes() + b.WithExtent({cut.n, cut.k}).TotalBytes() >
         limit) {
    if (!(cut.k > Larger(cut.m, cut.n) && halve(cut.k, unit.k)) && !halve_output() &&
        !halve(cut.k, unit.k))
      break;
  }
  return cut;
}

// The product of one output band over K from `first` to `first + depth`.
absl::StatusOr<std::string> Multiply(Connection& connection, const TensorRef& a, const TensorRef& b,
                                     const Band& band, int64_t first, int64_t depth, DType dtype) {
  v1::GemmRequest request;
  WriteBand(a, {band.row, first, {band.extent.rows, depth}}, request.mutable_a());
  WriteBand(b, {band.column, first, {band.extent.columns, depth}}, request.mutable_b());
  request.set_dtype(WriteEnum<v1::DType>(dtype));
  BS_ASSIGN_OR_RETURN(v1::GemmResponse response, connection.Call(&Stub::Gemm, request));
  if (std::ssize(response.output().data()) !=
      band.extent.rows * band.extent.columns * SizeOf(dtype)) {
    return absl::DataLossError("the server sent a product of the wrong size");
  }
  return std::move(*response.mutable_output()->mutable_data());
}

absl::StatusOr<std::string> MultiplyBand(Connection& connection, const TensorRef& a,
                                         const TensorRef& b, const Band& band, int64_t step,
                                         DType dtype) {
  const int64_t depth = a.spec.extent().columns;
  if (step >= depth) return Multiply(connection, a, b, band, 0, depth, dtype);
  std::vector<float> sums(band.extent.rows * band.extent.columns);
  for (int64_t first = 0; first < depth; first += step) {
    BS_ASSIGN_OR_RETURN(
        const std::string partial,
        Multiply(connection, a, b, band, first, Smaller(step, depth - first), DType::kFp32));
    for (int64_t i = 0; i < std::ssize(sums); ++i)
      sums[i] += LoadAt<float>(BytesOf(partial).data(), i);
  }
  std::string product;
  const std::span<uint8_t> bytes = AllocateBytes(std::ssize(sums) * SizeOf(dtype), &product);
  for (int64_t i = 0; i < std::ssize(sums); ++i) StoreValue(dtype, bytes.data(), i, sums[i]);
  return product;
}

}  // namespace

absl::Status Client::Gemm(const TensorRef& a, const TensorRef& b, DType dtype,
                          std::span<uint8_t> output) const {
  BS_RETURN_IF_ERROR(Within("a", CheckTensor(a, Direction::kRowwise)));
  BS_RETURN_IF_ERROR(Within("b", CheckTensor(b, Direction::kRowwise)));
  BS_ASSIGN_OR_RETURN(Shape shape, GemmShapeOf(a.spec, b.spec));
  const TensorSpec target = TensorSpec::Plain(dtype, std::move(shape));
  BS_RETURN_IF_ERROR(CheckBuffers(target, {output}));
  if (output.empty()) return absl::OkStatus();
  const TensorRef left = OnlyDirection(a, Direction::kRowwise);
  const TensorRef right = OnlyDirection(b, Direction::kRowwise);
  const Cut cut = ChooseCut(left.spec, right.spec, connection_->band_bytes());
  const BandGrid bands(target.extent(), {cut.m, cut.n});
  return connection_->RunAll(bands.size(), [&](int64_t i) -> absl::Status {
    BS_ASSIGN_OR_RETURN(const std::string product,
                        MultiplyBand(*connection_, left, right, bands[i], cut.k, dtype));
    return StoreBand({BytesOf(product)}, target, bands[i], {output});
  });
}

}  // namespace blockscale
