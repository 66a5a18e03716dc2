// Resident tensors that a client call makes for its own use.
#pragma once

#include <deque>

#include "client/cpp/transfer.h"

namespace blockscale {

// Releases its tensors when it ends.
class Residents {
 public:
  explicit Residents(const Client& client) : client_(client) {}
  Residents(const Residents&) = delete;
  Residents& operator=(const Residents&) = delete;
  ~Residents() {
    for (const std::string& handle : handles_) client_.Release(handle).IgnoreError();
  }

  const std::string& Adopt(std::string handle) { return handles_.emplace_back(std::move(handle)); }

  absl::StatusOr<std::string> Upload(const TensorRef& tensor) {
    BS_ASSIGN_OR_RETURN(std::string handle, client_.Upload(tensor));
    return Adopt(std::move(handle));
  }

 private:
  const Client& client_;
  std::deque<std::string> handles_;
};

struct Description {
  TensorSpec spec;
  uint64_t generation;
};

absl::StatusOr<Description> DescribeResident(Connection& connection, const std::string& handle);
absl::Status DownloadInto(Connection& connection, const std::string& handle,
                          const Description& tensor, const TensorBuffers& output);

}  // namespace blockscale
