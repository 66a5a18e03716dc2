// Resident tensors that a client call makes for its own use.
#pragma once

#include <deque>

#include "client/cpp/transfer.h"

namespace blockscale {

// To the server that has the handle `near`, or the client's home if that is empty.
absl::StatusOr<std::string> UploadNear(Connection& connection, const TensorRef& tensor,
                                       const std::string& near);

// Keeps its tensors on one server, and releases them when it ends.
class Residents {
 public:
  Residents(const Client& client, Connection& connection, std::string near = "")
      : client_(client), connection_(connection), near_(std::move(near)) {}
  Residents(const Residents&) = delete;
  Residents& operator=(const Residents&) = delete;
  ~Residents() {
    for (const std::string& handle : handles_) client_.Release(handle).IgnoreError();
  }

  const std::string& Adopt(std::string handle) { return handles_.emplace_back(std::move(handle)); }

  absl::StatusOr<std::string> Upload(const TensorRef& tensor) {
    BS_ASSIGN_OR_RETURN(std::string handle, UploadNear(connection_, tensor, near_));
    near_ = handle;
    return Adopt(std::move(handle));
  }

 private:
  const Client& client_;
  Connection& connection_;
  std::string near_;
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
