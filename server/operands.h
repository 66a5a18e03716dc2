// An operation's inputs and outputs, whether inline or resident.
#pragma once

#include "server/operation.h"

namespace blockscale::server {

class Operand {
 public:
  // `Message` is v1::Tensor or v1::QuantizedTensor. Leaves the sizes of inline parts to CheckSizes.
  template <typename Message>
  static absl::StatusOr<Operand> Read(Store& store, const Message& message);

  absl::Status CheckSizes(std::optional<Direction> only = {}) const;

  const TensorSpec& spec() const { return tensor_.spec; }
  // Its parts are empty if it is resident.
  const TensorRef& tensor() const { return tensor_; }
  PackCache* packs() const { return is_resident() ? resident_->packs.get() : nullptr; }
  bool is_resident() const { return resident_ != nullptr; }

  absl::Status Stage(Runner& runner, std::optional<Direction> only = {});
  // After Stage.
  MatrixView matrix() const { return MatrixAt(tensor_, staged_[Part::kData]); }
  QuantizedView quantized() const { return QuantizedAt(tensor_, staged_); }

 private:
  TensorRef tensor_;
  std::shared_ptr<const Resident> resident_;
  PerPart<uint8_t*> staged_;
};

// The tensor that `resident.into` names, or null if it names none.
absl::StatusOr<std::shared_ptr<const Resident>> FindDestination(Store& store,
                                                                const v1::Resident& resident);

template <typename Message>
class Result {
 public:
  // With `resident.into`, spec() then has that tensor's logical shape.
  template <typename Request>
  absl::Status Plan(Store& store, const TensorSpec& spec, const Request& request,
                    Message* message) {
    store_ = &store;
    message_ = message;
    tensor_.spec = spec;
    if (!request.has_resident()) return absl::OkStatus();
    into_ = request.resident().into();
    BS_ASSIGN_OR_RETURN(const auto existing, FindDestination(store, request.resident()));
    if (existing == nullptr) return absl::OkStatus();
    tensor_.spec = existing->spec;
    return Within("resident.into", CheckSameMatrix(spec, existing->spec));
  }

  const TensorSpec& spec() const { return tensor_.spec; }
  int64_t reply_bytes() const { return into_ ? 0 : spec().TotalBytes() + GapBytes(); }

  // For an unquantized result, after Plan. 0 leaves its rows packed.
  absl::Status SetRowStride(int64_t stride) {
    if (stride == 0) return absl::OkStatus();
    if (into_) return Invalid("a resident tensor has packed rows");
    tensor_.row_stride = stride;
    return CheckRowStride(tensor_);
  }

  absl::Status Stage(Runner& runner) {
    if (into_) {
      BS_ASSIGN_OR_RETURN(fresh_, store_->Allocate(spec()));
      for (const Part part : kParts) staged_[part] = fresh_->parts[part].get();
      return absl::OkStatus();
    }
    PerPart<int64_t> bytes = spec().PartBytes();
    bytes[Part::kData] += GapBytes();
    for (const Part part : kParts) {
      if (bytes[part] == 0) continue;
      BS_ASSIGN_OR_RETURN(staged_[part], runner.Out(AllocatePart(part, bytes[part], message_)));
    }
    // On a GPU the gaps would hold whatever had the memory before.
    return GapBytes() == 0 ? absl::OkStatus()
                           : runner.stream().Zero(staged_[Part::kData], bytes[Part::kData]);
  }

  // After Stage.
  MatrixView matrix() const { return MatrixAt(tensor_, staged_[Part::kData]); }
  QuantizedView quantized() const { return QuantizedAt(tensor_, staged_); }

  // `basis` is as for Store::Replace.
  absl::Status Commit(const Resident* basis = nullptr) {
    WriteSpec(spec(), message_);
    if constexpr (std::is_same_v<Message, v1::Tensor>) message_->set_row_stride(tensor_.row_stride);
    if (!into_) return absl::OkStatus();
    if (into_->empty()) {
      message_->set_handle(store_->Add(std::move(fresh_)));
      return absl::OkStatus();
    }
    message_->set_handle(*into_);
    return Within("resident.into", store_->Replace(*into_, std::move(fresh_), basis));
  }

 private:
  int64_t GapBytes() const { return spec().extent().rows * (tensor_.Pitch() - spec().RowBytes()); }

  Store* store_ = nullptr;
  Message* message_ = nullptr;
  TensorRef tensor_;
  std::optional<std::string> into_;  // Set if it stays resident; empty for a new handle.
  std::shared_ptr<Resident> fresh_;
  PerPart<uint8_t*> staged_;
};

}  // namespace blockscale::server
