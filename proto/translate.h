// The one translation between API messages and the types of kernels/format. Readers validate, and
// their errors name the field.
#pragma once

#include "blockscale/v1/blockscale.pb.h"
#include "kernels/format/error_stats.h"
#include "kernels/format/gemm_plan.h"
#include "kernels/format/options.h"
#include "kernels/format/shard.h"

namespace blockscale {

// Each API enum lists its counterpart's values in order, after an UNSPECIFIED 0.
template <typename Enum>
absl::StatusOr<std::optional<Enum>> ReadEnum(const std::string& field, int value) {
  if (value == 0) return std::nullopt;
  if (value > 0 && value <= std::ssize(NamesOf(Enum{}))) return static_cast<Enum>(value - 1);
  return Invalid(field, " is ", value, ", which is none of ", absl::StrJoin(NamesOf(Enum{}), ", "));
}

template <typename Enum>
absl::StatusOr<Enum> ReadRequiredEnum(const std::string& field, int value) {
  BS_ASSIGN_OR_RETURN(const std::optional<Enum> read, ReadEnum<Enum>(field, value));
  if (read) return *read;
  return Invalid(field, " is not set; it takes ", absl::StrJoin(NamesOf(Enum{}), ", "));
}

template <typename ApiEnum, typename Enum>
ApiEnum WriteEnum(Enum value) {
  return static_cast<ApiEnum>(static_cast<int>(value) + 1);
}

// Refuses a field that this version does not know, at any depth: ignoring an option of a later
// version would give the caller other bytes than it asked for.
absl::Status CheckKnownFields(const google::protobuf::Message& message);

using ApiShape = google::protobuf::RepeatedField<int64_t>;
absl::StatusOr<Shape> ReadShape(const ApiShape& shape);
void WriteShape(const Shape& shape, ApiShape* message);

absl::StatusOr<Recipe> ReadRecipe(const v1::Recipe& message);
void WriteRecipe(const Recipe& recipe, v1::Recipe* message);

// These point into the message. They check the description, and leave sizes to CheckTensor.
absl::StatusOr<TensorRef> ReadTensor(const v1::Tensor& message);
absl::StatusOr<TensorRef> ReadTensor(const v1::QuantizedTensor& message);
PerPart<ByteSpan> PartsOf(const v1::Tensor& message);
PerPart<ByteSpan> PartsOf(const v1::QuantizedTensor& message);

void WriteSpec(const TensorSpec& spec, v1::Tensor* message);
void WriteSpec(const TensorSpec& spec, v1::QuantizedTensor* message);

// Sizes a part of the message and returns its zeroed bytes.
std::span<uint8_t> AllocatePart(Part part, int64_t bytes, v1::Tensor* message);
std::span<uint8_t> AllocatePart(Part part, int64_t bytes, v1::QuantizedTensor* message);

void WriteLayouts(const TensorSpec& spec,
                  google::protobuf::RepeatedPtrField<v1::PartLayout>* layouts);

Maxima ReadMaxima(const v1::Maxima& message);
void WriteMaxima(const Maxima& maxima, v1::Maxima* message);

absl::StatusOr<Shard> ReadShard(const v1::Shard& message);

absl::StatusOr<GemmOptions> ReadGemmOptions(const v1::GemmRequest& message);
void WriteGemmOptions(const GemmOptions& options, v1::GemmRequest* message);

// The trailer that marks a refusal as worth retrying, after that many milliseconds.
inline constexpr const char* kRetryTrailer = "grpc-retry-pushback-ms";

ErrorStats ReadStatistics(const v1::Statistics& message);
void WriteStatistics(const ErrorStats& stats, v1::Statistics* message);

inline ByteSpan BytesOf(const std::string& bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

// Sizes a bytes field and returns its zeroed bytes.
std::span<uint8_t> AllocateBytes(int64_t bytes, std::string* field);

}  // namespace blockscale
