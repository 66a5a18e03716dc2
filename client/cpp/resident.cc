// Resident tensors, which travel in ranges of bytes.
#include "client/cpp/resident.h"

namespace blockscale {
namespace {

struct Range {
  Part part;
  int64_t offset;
  int64_t length;
};

std::vector<Range> RangesOf(const TensorSpec& spec, int64_t longest) {
  const PerPart<int64_t> bytes = spec.PartBytes();
  std::vector<Range> ranges;
  for (const Part part : kParts) {
    for (int64_t offset = 0; offset < bytes[part]; offset += longest) {
      ranges.push_back({part, offset, Smaller(longest, bytes[part] - offset)});
    }
  }
  return ranges;
}

// Ranges count packed bytes, so a strided part is read row by row.
void AddRange(const TensorRef& tensor, const Range& range, v1::UploadRequest& request) {
  v1::UploadRequest::Range& message = *request.add_ranges();
  message.set_part(WriteEnum<v1::Part>(range.part));
  message.set_offset(range.offset);
  uint8_t* const packed = AllocateBytes(range.length, message.mutable_data()).data();
  const ByteSpan source = tensor.parts[range.part];
  const bool strided = range.part == Part::kData && tensor.row_stride != 0;
  const int64_t row_bytes = strided ? tensor.spec.RowBytes() : std::ssize(source);
  const int64_t pitch = tensor.Pitch();
  for (int64_t done = 0; done < range.length;) {
    const auto [row, within] = std::div(range.offset + done, row_bytes);
    const int64_t count = Smaller(row_bytes - within, range.length - done);
    std::copy_n(source.data() + row * pitch + within, count, packed + done);
    done += count;
  }
}

}  // namespace

absl::StatusOr<Description> DescribeResident(Connection& connection, const std::string& handle) {
  v1::DownloadRequest request;
  request.set_handle(handle);
  BS_ASSIGN_OR_RETURN(const auto response, connection.Call(&Stub::Download, request));
  BS_ASSIGN_OR_RETURN(const TensorRef tensor, response.has_quantized()
                                                  ? ReadTensor(response.quantized())
                                                  : ReadTensor(response.tensor()));
  return Description{tensor.spec, response.generation()};
}

absl::Status DownloadInto(Connection& connection, const std::string& handle,
                          const Description& tensor, const TensorBuffers& output) {
  BS_RETURN_IF_ERROR(CheckBuffers(tensor.spec, output));
  const std::vector<Range> ranges = RangesOf(tensor.spec, connection.band_bytes());
  return connection.RunAll(std::ssize(ranges), [&](int64_t i) -> absl::Status {
    const auto [part, offset, length] = ranges[i];
    v1::DownloadRequest request;
    request.set_handle(handle);
    request.set_part(WriteEnum<v1::Part>(part));
    request.set_offset(offset);
    request.set_length(length);
    BS_ASSIGN_OR_RETURN(const auto response, connection.Call(&Stub::Download, request));
    if (response.generation() != tensor.generation)
      return absl::AbortedError("the tensor was replaced while it was being downloaded");
    if (std::ssize(response.data()) != length)
      return absl::DataLossError("the server sent a range of the wrong size");
    std::ranges::copy(BytesOf(response.data()), output[part].begin() + offset);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::string> Client::Upload(const TensorRef& tensor) const {
  BS_RETURN_IF_ERROR(CheckTensor(tensor));
  const std::vector<Range> ranges = RangesOf(tensor.spec, connection_->band_bytes());
  v1::UploadRequest first;
  if (tensor.spec.recipe) {
    WriteSpec(tensor.spec, first.mutable_quantized());
  } else {
    WriteSpec(tensor.spec, first.mutable_tensor());
  }
  if (tensor.spec.TotalBytes() <= connection_->band_bytes()) {
    for (const Range& range : ranges) AddRange(tensor, range, first);
    first.set_seal(true);
  }
  BS_ASSIGN_OR_RETURN(const auto begun, connection_->Call(&Stub::Upload, first));
  if (first.seal()) return begun.handle();

  v1::UploadRequest next;
  next.set_handle(begun.handle());
  absl::Status status = connection_->RunAll(std::ssize(ranges), [&](int64_t i) {
    v1::UploadRequest request = next;
    AddRange(tensor, ranges[i], request);
    return connection_->Call(&Stub::Upload, request).status();
  });
  next.set_seal(true);
  if (status.ok()) status = connection_->Call(&Stub::Upload, next).status();
  if (status.ok()) return begun.handle();
  Release(begun.handle()).IgnoreError();
  return status;
}

absl::StatusOr<OwnedTensor> Client::Download(const std::string& handle) const {
  BS_ASSIGN_OR_RETURN(const Description description, DescribeResident(*connection_, handle));
  OwnedTensor tensor = OwnedTensor::Zeros(description.spec);
  BS_RETURN_IF_ERROR(DownloadInto(*connection_, handle, description, tensor.Buffers()));
  return tensor;
}

absl::Status Client::Release(const std::string& handle) const {
  v1::ReleaseRequest request;
  request.set_handle(handle);
  return connection_->Call(&Stub::Release, request).status();
}

absl::StatusOr<std::string> Client::QuantizeResident(const std::string& input, const Recipe& recipe,
                                                     const std::string& into) const {
  v1::QuantizeRequest request;
  request.mutable_input()->set_handle(input);
  WriteRecipe(recipe, request.mutable_recipe());
  request.mutable_resident()->set_into(into);
  BS_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::Quantize, request));
  return response.output().handle();
}

absl::Status Client::Join(const std::vector<TensorRef>& pieces, const JoinPlan& plan,
                          const TensorBuffers& output) const {
  BS_RETURN_IF_ERROR(CheckBuffers(plan.output, output));
  if (pieces.size() != plan.first_rows.size() || !plan.output.recipe)
    return Invalid("the plan is not of these pieces");
  Residents residents(*this);
  v1::ConvertRequest request;
  for (size_t i = 0; i < pieces.size(); ++i) {
    BS_ASSIGN_OR_RETURN(const std::string handle,
                        Within(absl::StrCat("piece ", i), residents.Upload(pieces[i])));
    v1::ConvertRequest::Piece& piece = *request.add_pieces();
    piece.mutable_tensor()->set_handle(handle);
    piece.set_first_row(plan.first_rows[i]);
  }
  request.set_scale_layout(WriteEnum<v1::ScaleLayout>(plan.output.recipe->scale_layout));
  WriteShape(plan.output.shape, request.mutable_shape());
  request.mutable_resident();
  BS_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::Convert, request));
  const std::string& handle = residents.Adopt(response.output().handle());
  BS_ASSIGN_OR_RETURN(const Description joined, DescribeResident(*connection_, handle));
  return DownloadInto(*connection_, handle, joined, output);
}

}  // namespace blockscale
