// Passes a test's tensors to a client from shared memory: all of them, some or none.
#pragma once

#include "tests/server/test_server.h"

namespace blockscale {

class Arena {
 public:
  // With no client, everything stays where it is.
  Arena() = default;
  Arena(const Client& client, Random& random) : random_(random()), mode_(random() % 4) {
    if (mode_ >= 2) memory_ = Must(client.AllocateShared(6 << 20));
  }

  TensorRef In(TensorRef tensor) {
    for (ByteSpan& part : tensor.parts.values) part = Copy(part).value_or(part);
    return tensor;
  }

  // Finish copies them back.
  TensorBuffers Out(TensorBuffers buffers) {
    for (std::span<uint8_t>& part : buffers.values) {
      const std::optional<ByteSpan> copy = Copy(part);
      if (!copy) continue;
      outputs_.emplace_back(*copy, part);
      part = {const_cast<uint8_t*>(copy->data()), copy->size()};
    }
    return buffers;
  }
  std::span<uint8_t> Out(Bytes& bytes) { return Out(TensorBuffers{bytes})[Part::kData]; }

  absl::Status Finish(absl::Status status) {
    for (const auto& [copy, original] : std::exchange(outputs_, {}))
      std::ranges::copy(copy, original.begin());
    return status;
  }

 private:
  // Mode 2 shares everything, aligned; mode 3 shares some things, at any address.
  std::optional<ByteSpan> Copy(ByteSpan bytes) {
    const size_t offset = mode_ == 2 ? RoundUp(used_, 16) : used_ + random_() % 16;
    if (offset + bytes.size() > memory_.bytes.size() || (mode_ == 3 && random_() % 3 == 0))
      return std::nullopt;
    used_ = static_cast<int64_t>(offset + bytes.size());
    std::ranges::copy(bytes, memory_.bytes.data() + offset);
    return memory_.bytes.subspan(offset, bytes.size());
  }

  Random random_;
  uint64_t mode_ = 0;
  SharedMemory memory_;
  int64_t used_ = 0;
  std::vector<std::pair<ByteSpan, std::span<uint8_t>>> outputs_;
};

}  // namespace blockscale
