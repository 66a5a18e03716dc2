// Gemm. A small one is a single call. In a large one B is resident, and A goes in bands of rows.
#include "client/cpp/resident.h"

namespace blockscale {
namespace {

// B is decoded again for each band, so a band has at least this many rows.
constexpr int64_t kLeastRows = 256;

absl::Status CheckInputs(const TensorRef& a, const GemmSettings& settings, const TensorSpec& target,
                         std::span<uint8_t> output) {
  BS_RETURN_IF_ERROR(Within("a", CheckTensor(a, settings.options.a_direction)));
  if (settings.c) BS_RETURN_IF_ERROR(Within("c", CheckTensor(*settings.c)));
  if (settings.bias) BS_RETURN_IF_ERROR(Within("bias", CheckTensor(*settings.bias)));
  return Within("output", CheckTensor({target, {output}, settings.output_row_stride}));
}

// Each group's rows that lie within a band.
std::vector<int64_t> GroupRowsWithin(std::vector<int64_t> counts, const Band& band) {
  int64_t first = 0;
  for (int64_t& count : counts) {
    const int64_t end = first + count;
    count = Larger<int64_t>(Smaller(end, band.row + band.extent.rows) - Larger(first, band.row), 0);
    first = end;
  }
  return counts;
}

template <typename Message>
void WriteWhole(const TensorRef& tensor, Message* message) {
  WriteBand(tensor, {0, 0, tensor.spec.extent()}, message);
  WriteShape(tensor.spec.shape, message->mutable_shape());
}

class BandedGemm {
 public:
  BandedGemm(const Client& client, Connection& connection, const TensorRef& a,
             const GemmSettings& settings, TensorSpec target, std::span<uint8_t> output)
      : client_(client),
        connection_(connection),
        a_(a.spec.recipe ? OnlyDirection(a, settings.options.a_direction) : a),
        settings_(settings),
        output_{std::move(target), {}, settings.output_row_stride},
        bytes_(output) {}

  // Whether all of A, C, the bias and the output fit one call beside `b_bytes`.
  bool FitsOneCall(int64_t b_bytes) const {
    const int64_t bias_bytes = settings_.bias ? settings_.bias->spec.TotalBytes() : 0;
    return Larger(InputBytes(rows()) + bias_bytes + b_bytes, output_.spec.TotalBytes()) <=
           connection_.band_bytes();
  }

  // `shared` has B.
  absl::Status Run(v1::GemmRequest shared) {
    if (output_.spec.TotalBytes() == 0) return absl::OkStatus();
    Residents residents(client_);
    const bool one_call = FitsOneCall(0);
    if (settings_.bias && one_call) WriteWhole(*settings_.bias, shared.mutable_bias());
    if (settings_.bias && !one_call) {
      BS_ASSIGN_OR_RETURN(*shared.mutable_bias()->mutable_handle(),
                          residents.Upload(*settings_.bias));
    }
    // A recipe's global scale and random draws are those of the whole A.
    if (!one_call && settings_.options.a_recipe) BS_RETURN_IF_ERROR(QuantizeA());
    const int64_t columns = output_.spec.extent().columns;
    const int64_t least =
        a_.spec.recipe ? Along(direction(), BandAlignment(*a_.spec.recipe)).rows : 1;
    const BandGrid bands = connection_.BandsOf(
        {rows(), columns}, {Larger(least, kLeastRows), columns}, [&](Extent band) {
          return Larger(InputBytes(band.rows), output_.spec.WithExtent(band).TotalBytes());
        });
    return connection_.RunAll(bands.size(), [&](int64_t i) { return RunBand(shared, bands[i]); });
  }

 private:
  Direction direction() const { return settings_.options.a_direction; }
  int64_t rows() const { return output_.spec.extent().rows; }

  // The part of A's tensor that holds `count` rows of the operand.
  Band BandOfA(int64_t first, int64_t count) const {
    const Extent origin = Along(direction(), {first, 0});
    return {origin.rows, origin.columns,
            Along(direction(), {count, Along(direction(), a_.spec.extent()).columns})};
  }

  int64_t InputBytes(int64_t count) const {
    const int64_t c_bytes = settings_.c ? count * settings_.c->spec.RowBytes() : 0;
    return a_.spec.WithExtent(BandOfA(0, count).extent).TotalBytes() + c_bytes;
  }

  absl::Status QuantizeA() {
    const Recipe recipe =
        OnlyDirection(*std::exchange(settings_.options.a_recipe, {}), direction());
    quantized_a_ = OwnedTensor::Zeros(TensorSpec::Quantized(recipe, a_.spec.shape));
    BS_RETURN_IF_ERROR(Within("a", client_.Quantize(a_, recipe, quantized_a_.Buffers())));
    a_ = quantized_a_.Ref();
    return absl::OkStatus();
  }

  // Inline if `residents` is null, and otherwise by way of an upload.
  template <typename Message>
  static absl::Status Send(const TensorRef& whole, const Band& band, Residents* residents,
                           Message* message) {
    WriteBand(whole, band, message);
    if (residents == nullptr) return absl::OkStatus();
    BS_ASSIGN_OR_RETURN(const TensorRef part, ReadTensor(*message));
    BS_ASSIGN_OR_RETURN(const std::string handle, residents->Upload(part));
    message->Clear();
    message->set_handle(handle);
    return absl::OkStatus();
  }

  // Even the smallest band of a very wide A or output is larger than a message.
  absl::Status RunBand(v1::GemmRequest request, const Band& band) const {
    GemmOptions options = settings_.options;
    options.group_rows = GroupRowsWithin(options.group_rows, band);
    WriteGemmOptions(options, &request);
    Residents residents(client_);
    Residents* const uploads =
        InputBytes(band.extent.rows) > connection_.band_bytes() ? &residents : nullptr;
    const Band of_a = BandOfA(band.row, band.extent.rows);
    BS_RETURN_IF_ERROR(a_.spec.recipe ? Send(a_, of_a, uploads, request.mutable_a())
                                      : Send(a_, of_a, uploads, request.mutable_plain_a()));
    if (settings_.c) BS_RETURN_IF_ERROR(Send(*settings_.c, band, uploads, request.mutable_c()));
    const Placement placement = PlaceBand(output_.spec, band, output_.Pitch())[Part::kData];
    if (placement.bytes() > connection_.band_bytes()) request.mutable_resident();

    BS_ASSIGN_OR_RETURN(const auto response, connection_.Call(&Stub::Gemm, request));
    OwnedTensor downloaded;
    if (request.has_resident()) {
      BS_ASSIGN_OR_RETURN(downloaded,
                          client_.Download(residents.Adopt(response.output().handle())));
    }
    const ByteSpan product =
        request.has_resident() ? downloaded.parts[Part::kData] : BytesOf(response.output().data());
    if (std::ssize(product) != placement.bytes())
      return absl::DataLossError("the server sent a product of the wrong size");
    Scatter(placement, product.data(), bytes_.data());
    return absl::OkStatus();
  }

  const Client& client_;
  Connection& connection_;
  TensorRef a_;
  OwnedTensor quantized_a_;
  GemmSettings settings_;
  const TensorRef output_;  // Its geometry; the bytes are bytes_.
  const std::span<uint8_t> bytes_;
};

v1::QuantizedTensor* AddWeights(size_t count, v1::GemmRequest& request) {
  return count == 1 ? request.mutable_b() : request.add_experts();
}

}  // namespace

GemmSpecs GemmSettings::SpecsWith(const TensorSpec& a, std::vector<TensorSpec> b) const {
  GemmSpecs specs{a, std::move(b)};
  if (c) specs.c = c->spec;
  if (bias) specs.bias = bias->spec;
  return specs;
}

absl::Status Client::Gemm(const TensorRef& a, const std::vector<TensorRef>& b,
                          const GemmSettings& settings, std::span<uint8_t> output) const {
  std::vector<TensorSpec> specs(b.size());
  std::ranges::transform(b, specs.begin(), &TensorRef::spec);
  BS_ASSIGN_OR_RETURN(const TensorSpec target,
                      PlanGemm(settings.SpecsWith(a.spec, specs), settings.options));
  BS_RETURN_IF_ERROR(CheckInputs(a, settings, target, output));
  BandedGemm gemm(*this, *connection_, a, settings, target, output);
  const Direction direction = settings.options.b_direction;
  const bool one_call =
      gemm.FitsOneCall(std::ssize(b) * OnlyDirection(b.front(), direction).spec.TotalBytes());
  Residents residents(*this);
  v1::GemmRequest shared;
  for (const TensorRef& tensor : b) {
    const TensorRef weights = OnlyDirection(tensor, direction);
    BS_RETURN_IF_ERROR(Within("b", CheckTensor(weights)));
    if (one_call) {
      WriteWhole(weights, AddWeights(b.size(), shared));
    } else {
      BS_ASSIGN_OR_RETURN(*AddWeights(b.size(), shared)->mutable_handle(),
                          Within("b", residents.Upload(weights)));
    }
  }
  return gemm.Run(std::move(shared));
}

absl::Status Client::GemmResident(const TensorRef& a, const std::vector<std::string>& b,
                                  const GemmSettings& settings, std::span<uint8_t> output) const {
  if (b.empty()) return Invalid("there is no b");
  // The server checks that the other experts are like the first.
  BS_ASSIGN_OR_RETURN(const Description first,
                      Within("b", DescribeResident(*connection_, b.front())));
  BS_ASSIGN_OR_RETURN(
      const TensorSpec target,
      PlanGemm(settings.SpecsWith(a.spec, std::vector(b.size(), first.spec)), settings.options));
  BS_RETURN_IF_ERROR(CheckInputs(a, settings, target, output));
  v1::GemmRequest shared;
  for (const std::string& handle : b) AddWeights(b.size(), shared)->set_handle(handle);
  return BandedGemm(*this, *connection_, a, settings, target, output).Run(std::move(shared));
}

}  // namespace blockscale
