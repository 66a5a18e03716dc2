// Connecting, describing, and the calls whose bands need nothing but their own bytes.
#include "client/cpp/connection.h"

namespace blockscale {

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  Client client(std::make_shared<Connection>(address, options));
  const absl::Status status = client.DescribeServer().status();
  if (absl::IsUnimplemented(status)) {
    return absl::UnavailableError(
        absl::StrCat("the server at ", Quoted(address), " is not a blockscale server"));
  }
  BS_RETURN_IF_ERROR(status);
  return client;
}

Usage Client::usage() const { return connection_->usage(); }

absl::StatusOr<v1::ServerInfo> Client::DescribeServer() const {
  BS_ASSIGN_OR_RETURN(const auto response,
                      connection_->Call(&Stub::Describe, v1::DescribeRequest()));
  return response.server();
}

absl::StatusOr<v1::Plan> Client::DescribePlan(const Recipe& recipe, const Shape& shape,
                                              DType dtype) const {
  v1::DescribeRequest request;
  WriteRecipe(recipe, request.mutable_recipe());
  WriteShape(shape, request.mutable_shape());
  request.set_dtype(WriteEnum<v1::DType>(dtype));
  BS_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::Describe, request));
  return response.plan();
}

absl::Status Client::Dequantize(const TensorRef& input, DType dtype, std::span<uint8_t> output,
                                std::optional<Direction> direction) const {
  BS_ASSIGN_OR_RETURN(const Direction chosen, DirectionToRead(input.spec, direction));
  const TensorRef source = OnlyDirection(input, chosen);
  const TensorSpec target = TensorSpec::Plain(dtype, input.spec.shape);
  BS_RETURN_IF_ERROR(Within("input", CheckTensor(source)));
  BS_RETURN_IF_ERROR(CheckBuffers(target, {output}));
  if (output.empty()) return absl::OkStatus();
  const BandGrid bands = connection_->BandsOf(
      target.extent(), BandAlignment(source.spec.recipe.value()), [&](Extent band) {
        return Larger(source.spec.WithExtent(band).TotalBytes(),
                      target.WithExtent(band).TotalBytes());
      });
  return connection_->RunAll(bands.size(), [&](int64_t i) -> absl::Status {
    v1::DequantizeRequest request;
    WriteBand(source, bands[i], request.mutable_input());
    request.set_dtype(WriteEnum<v1::DType>(dtype));
    BS_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::Dequantize, request));
    return StoreBand(PartsOf(response.output()), target, bands[i], {output});
  });
}

absl::Status Client::Relayout(const TensorRef& input, ScaleLayout layout,
                              const TensorBuffers& output) const {
  BS_RETURN_IF_ERROR(Within("input", CheckTensor(input)));
  BS_ASSIGN_OR_RETURN(const JoinPlan plan, PlanJoin({{input.spec}}, layout, std::nullopt));
  const TensorSpec& target = plan.output;
  BS_RETURN_IF_ERROR(CheckBuffers(target, output));
  const Extent from = BandAlignment(input.spec.recipe.value());
  const Extent to = BandAlignment(target.recipe.value());
  const BandGrid bands = connection_->BandsOf(
      target.extent(), {Larger(from.rows, to.rows), Larger(from.columns, to.columns)},
      [&](Extent band) {
        return Larger(input.spec.WithExtent(band).TotalBytes(),
                      target.WithExtent(band).TotalBytes());
      });
  return connection_->RunAll(bands.size(), [&](int64_t i) -> absl::Status {
    v1::ConvertRequest request;
    WriteBand(input, bands[i], request.add_pieces()->mutable_tensor());
    request.set_scale_layout(WriteEnum<v1::ScaleLayout>(layout));
    BS_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::Convert, request));
    return StoreBand(PartsOf(response.output()), target, bands[i], output);
  });
}

}  // namespace blockscale
