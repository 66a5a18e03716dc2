// Messages whose `bytes` fields never enter protobuf. On the wire they are ordinary messages; in
// memory each such field holds a ticket for a payload, which stays in the buffer that it came in.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "kernels/format/band.h"

namespace blockscale {

// Bytes in as many pieces as the network made of them.
struct Payload {
  std::vector<ByteSpan> pieces;
  int64_t size = 0;

  void CopyTo(uint8_t* to) const { Scatter({0, size, size, 1}, to); }
  // REQUIRES: placement.bytes() == size.
  void Scatter(const Placement& placement, uint8_t* whole) const;
};

// Parsing multiplies the size of a message's small fields, so these bound it.
inline constexpr int64_t kMaxNestedMessages = int64_t{1} << 17;
inline constexpr int64_t kMaxDescriptionBytes = int64_t{4} << 20;  // All but payloads and floats.

enum class UnknownFields : uint8_t {
  // Ignoring an option of a later version would give the caller other bytes than it asked for.
  kRefuse,
  kSkip,
};

class Inbound {
 public:
  // Empties `buffer`. Call it once.
  absl::Status Decode(grpc::ByteBuffer& buffer, UnknownFields unknown,
                      google::protobuf::Message& message);

  // REQUIRES: `field` is of the decoded message.
  const Payload& Of(const std::string& field) const;
  // About what the decoded message takes, without its payloads.
  int64_t message_bytes() const { return message_bytes_; }
  // After this, the payloads have only their sizes.
  void FreePayloads();

 private:
  // Holds the last reference to each slice. Dropping that through a Slice, on a thread that is not
  // gRPC's, crashes gRPC 1.51 when its quota is short.
  grpc::ByteBuffer owner_;
  std::vector<grpc::Slice> slices_;
  std::vector<Payload> payloads_;
  int64_t message_bytes_ = 0;
};

class Outbound {
 public:
  // `field` will be sent as these bytes, which must not change while `keeper` is held.
  void Put(ByteSpan bytes, std::shared_ptr<const void> keeper, std::string* field);
  // REQUIRES: every `bytes` field of the message is empty or was Put.
  std::vector<grpc::Slice> Encode(const google::protobuf::Message& message) const;

 private:
  std::vector<std::pair<ByteSpan, std::shared_ptr<const void>>> payloads_;
};

}  // namespace blockscale
