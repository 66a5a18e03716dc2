// An operation's inputs and outputs, whether inline or resident.
#pragma once

#include "server/operation.h"

namespace blockscale::server {

class Operand {
 public:
  // `Message` is v1::Tensor or v1::QuantizedTensor. Leaves the sizes of inline parts to CheckSizes.
  template <typename Message>
  static absl::StatusOr<Operand> Read(Store& store, const Message& message);

  Operand() = default;
  explicit Operand(TensorRef tensor) : tensor_(std::move(tensor)) {}

  absl::Status CheckSizes(std::optional<Direction> only = {}) const;

  const TensorSpec& spec() const { return tensor_.spec; }
  // Its parts are empty if it is resident.
  const TensorRef& tensor() const { return tensor_; }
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
  int64_t reply_bytes() const { return into_ ? 0 : spec().TotalBytes(); }

  absl::Status Stage(Runner& runner) {
    if (into_) {
      BS_ASSIGN_OR_RETURN(fresh_, store_->Allocate(spec()));
      for (const Part part : kParts) staged_[part] = fresh_->parts[part].get();
      return absl::OkStatus();
    }
    const PerPart<int64_t> bytes = spec().PartBytes();
    for (const Part part : kParts) {
      if (bytes[part] == 0) continue;
      BS_ASSIGN_OR_RETURN(staged_[part], runner.Out(AllocatePart(part, bytes[part], message_)));
    }
    return absl::OkStatus();
  }

  // After Stage.
  MatrixView matrix() const { return MatrixAt(tensor_, staged_[Part::kData]); }
  QuantizedView quantized() const { return QuantizedAt(tensor_, staged_); }

  absl::Status Commit() {
    WriteSpec(spec(), message_);
    if (!into_) return absl::OkStatus();
    if (into_->empty()) {
      message_->set_handle(store_->Add(std::move(fresh_)));
      return absl::OkStatus();
    }
    message_->set_handle(*into_);
    return Within("resident.into", store_->Replace(*into_, std::move(fresh_)));
  }

 private:
  Store* store_ = nullptr;
  Message* message_ = nullptr;
  TensorRef tensor_;
  std::optional<std::string> into_;  // Set if it stays resident; empty for a new handle.
  std::shared_ptr<Resident> fresh_;
  PerPart<uint8_t*> staged_;
};

}  // namespace blockscale::server
