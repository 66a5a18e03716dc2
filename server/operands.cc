#include "server/operands.h"

#include <algorithm>

namespace blockscale::server {
namespace {

// What a message says beside its handle must be true of the resident tensor.
absl::Status CheckAgrees(const v1::Tensor& message, const TensorSpec& spec) {
  if (spec.recipe)
    return Invalid("handle is of ", ToString(spec), ", not of an unquantized tensor");
  if (message.row_stride() != 0) return Invalid("row_stride does not fit a handle");
  BS_ASSIGN_OR_RETURN(const auto dtype, ReadEnum<DType>("dtype", message.dtype()));
  if (dtype.value_or(spec.dtype) == spec.dtype) return absl::OkStatus();
  return Invalid("dtype is ", NameOf(dtype.value()), ", but handle is of ", ToString(spec));
}

absl::Status CheckAgrees(const v1::QuantizedTensor& message, const TensorSpec& spec) {
  if (!spec.recipe) return Invalid("handle is of ", ToString(spec), ", not of a quantized tensor");
  if (message.data_row_stride() != 0) return Invalid("data_row_stride does not fit a handle");
  if (!message.has_recipe()) return absl::OkStatus();
  BS_ASSIGN_OR_RETURN(const Recipe recipe, ReadRecipe(message.recipe()));
  return Within("recipe differs from the handle's", CheckSameRecipe(recipe, *spec.recipe));
}

}  // namespace

template <typename Message>
absl::StatusOr<Operand> Operand::Read(Store& store, const Message& message) {
  Operand operand;
  if (message.handle().empty()) {
    BS_ASSIGN_OR_RETURN(operand.tensor_, ReadTensor(message));
    return operand;
  }
  if (!std::ranges::all_of(PartsOf(message).values, &ByteSpan::empty)) {
    return Invalid("it has both a handle and bytes");
  }
  BS_ASSIGN_OR_RETURN(operand.resident_, store.Find(message.handle()));
  const TensorSpec& spec = operand.resident_->spec;
  BS_RETURN_IF_ERROR(CheckAgrees(message, spec));
  BS_ASSIGN_OR_RETURN(const Shape shape, ReadShape(message.shape()));
  if (!shape.empty() && shape != spec.shape) {
    return Invalid("shape is ", ToString(shape), ", but handle is of ", ToString(spec));
  }
  operand.tensor_.spec = spec;
  return operand;
}

template absl::StatusOr<Operand> Operand::Read(Store&, const v1::Tensor&);
template absl::StatusOr<Operand> Operand::Read(Store&, const v1::QuantizedTensor&);

absl::Status Operand::CheckSizes(std::optional<Direction> only) const {
  return is_resident() ? absl::OkStatus() : CheckTensor(tensor_, only);
}

absl::Status Operand::Stage(Runner& runner, std::optional<Direction> only) {
  for (const Part part : kParts) {
    if (is_resident()) {
      staged_[part] = resident_->parts[part].get();
    } else if (!tensor_.parts[part].empty() &&
               only.value_or(DirectionOf(part)) == DirectionOf(part)) {
      BS_ASSIGN_OR_RETURN(staged_[part], runner.In(tensor_.parts[part]));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Resident>> FindDestination(Store& store,
                                                                const v1::Resident& resident) {
  if (resident.into().empty()) return nullptr;
  return Within("resident.into", store.Find(resident.into()));
}

}  // namespace blockscale::server
