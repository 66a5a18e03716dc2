// Upload, Download and Release.
#include "server/operation.h"

namespace blockscale::server {
namespace {

absl::Status CheckRange(const TensorSpec& spec, Part part, int64_t offset, int64_t length) {
  const int64_t size = spec.PartBytes()[part];
  if (offset >= 0 && length >= 0 && offset <= size - length) return absl::OkStatus();
  return Invalid(length, " bytes at offset ", offset, " do not lie within the ", size, " of ",
                 NameOf(part));
}

class UploadOperation : public OperationOn<v1::UploadRequest, v1::UploadResponse> {
 public:
  using OperationOn::OperationOn;

  absl::Status Plan() override {
    if (request_.has_tensor()) {
      BS_RETURN_IF_ERROR(Within("tensor", Begin(request_.tensor())));
    } else if (request_.has_quantized()) {
      BS_RETURN_IF_ERROR(Within("quantized", Begin(request_.quantized())));
    } else if (request_.has_handle()) {
      BS_ASSIGN_OR_RETURN(upload_, environment_.store.FindUpload(request_.handle()));
    } else {
      return Invalid("one of tensor, quantized and handle must be set");
    }
    Concerns(upload_->spec);
    for (const v1::UploadRequest::Range& range : request_.ranges()) {
      BS_ASSIGN_OR_RETURN(const Part part, ReadRequiredEnum<Part>("ranges.part", range.part()));
      ranges_.push_back({part, range.offset(), BytesOf(range.data())});
    }
    for (const Range& range : ranges_) {
      BS_RETURN_IF_ERROR(
          CheckRange(upload_->spec, range.part, range.offset, std::ssize(range.bytes)));
    }
    return absl::OkStatus();
  }

  absl::Status StageIn(Runner& runner) override {
    constexpr size_t kMostRanges = 4096;
    if (!request_.has_handle()) {
      BS_ASSIGN_OR_RETURN(upload_->tensor, environment_.store.Allocate(upload_->spec));
    }
    const std::scoped_lock lock(upload_->mutex);
    if (upload_->tensor == nullptr) return AlreadySealed();
    absl::Status status;
    for (const auto& [part, offset, bytes] : ranges_) {
      WrittenRanges& written = upload_->written[part];
      status = runner.stream().CopyIn(upload_->tensor->parts[part].get() + offset, bytes.data(),
                                      std::ssize(bytes));
      if (status.ok()) status = written.Add(offset, offset + std::ssize(bytes), kMostRanges);
      if (!status.ok()) break;
    }
    // Whoever takes the lock next may seal, and must find the bytes in place.
    status.Update(runner.stream().Synchronize());
    return status;
  }

  absl::Status Commit() override {
    Store& store = environment_.store;
    const std::scoped_lock lock(upload_->mutex);
    if (!request_.seal()) {
      response_.set_handle(request_.has_handle() ? request_.handle() : store.Add(upload_));
      return absl::OkStatus();
    }
    if (upload_->tensor == nullptr) return AlreadySealed();
    const PerPart<int64_t> sizes = upload_->spec.PartBytes();
    for (const Part part : kParts) {
      const int64_t unwritten = upload_->written[part].FirstUnwritten();
      if (unwritten == sizes[part]) continue;
      return Invalid("cannot seal: byte ", unwritten, " of the ", sizes[part], " of ", NameOf(part),
                     " was never written");
    }
    std::shared_ptr<const Resident> sealed = std::move(upload_->tensor);
    if (!request_.has_handle()) {
      response_.set_handle(store.Add(std::move(sealed)));
      return absl::OkStatus();
    }
    response_.set_handle(request_.handle());
    return store.Replace(request_.handle(), std::move(sealed));
  }

 private:
  struct Range {
    Part part;
    int64_t offset;
    ByteSpan bytes;
  };

  template <typename Message>
  absl::Status Begin(const Message& message) {
    BS_ASSIGN_OR_RETURN(const TensorRef tensor, ReadTensor(message));
    if (tensor.row_stride != 0 || !message.handle().empty()) {
      return Invalid("an upload begins with no handle and no row stride");
    }
    upload_ = std::make_shared<Upload>(tensor.spec);
    for (const Part part : kParts) ranges_.push_back({part, 0, tensor.parts[part]});
    return absl::OkStatus();
  }

  std::shared_ptr<Upload> upload_;
  std::vector<Range> ranges_;
};

class DownloadOperation : public OperationOn<v1::DownloadRequest, v1::DownloadResponse> {
 public:
  using OperationOn::OperationOn;

  absl::Status Plan() override {
    BS_ASSIGN_OR_RETURN(tensor_, environment_.store.Find(request_.handle()));
    const TensorSpec& spec = tensor_->spec;
    Concerns(spec);
    response_.set_generation(tensor_->generation);
    if (spec.recipe) {
      WriteSpec(spec, response_.mutable_quantized());
    } else {
      WriteSpec(spec, response_.mutable_tensor());
    }
    needs_worker = request_.part() != 0 || request_.offset() != 0 || request_.has_length();
    if (!needs_worker) return absl::OkStatus();
    BS_ASSIGN_OR_RETURN(part_, ReadRequiredEnum<Part>("part", request_.part()));
    BS_RETURN_IF_ERROR(CheckRange(spec, part_, request_.offset(), request_.length()));
    reply_bytes =
        request_.has_length() ? request_.length() : spec.PartBytes()[part_] - request_.offset();
    return absl::OkStatus();
  }

  absl::Status Run(Runner& runner) override {
    runner.CopyOnFinish(AllocateBytes(reply_bytes, response_.mutable_data()),
                        tensor_->parts[part_].get() + request_.offset());
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<const Resident> tensor_;
  Part part_ = Part::kData;
};

class ReleaseOperation : public OperationOn<v1::ReleaseRequest, v1::ReleaseResponse> {
 public:
  using OperationOn::OperationOn;

  absl::Status Plan() override {
    needs_worker = false;
    return environment_.store.Release(request_.handle());
  }
};

}  // namespace

std::unique_ptr<Operation> NewOperation(Environment& environment, const v1::UploadRequest& request,
                                        v1::UploadResponse& response) {
  return std::make_unique<UploadOperation>(environment, request, response);
}

std::unique_ptr<Operation> NewOperation(Environment& environment,
                                        const v1::DownloadRequest& request,
                                        v1::DownloadResponse& response) {
  return std::make_unique<DownloadOperation>(environment, request, response);
}

std::unique_ptr<Operation> NewOperation(Environment& environment, const v1::ReleaseRequest& request,
                                        v1::ReleaseResponse& response) {
  return std::make_unique<ReleaseOperation>(environment, request, response);
}

}  // namespace blockscale::server
