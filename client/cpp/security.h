// A client's TLS credentials and token.
#pragma once

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "client/cpp/client.h"

namespace blockscale {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
    const ClientSecurity& security);

// Thread-safe.
class TokenSource {
 public:
  explicit TokenSource(const ClientSecurity& security)
      : path_(security.token_file), token_(security.token) {}

  // Once, before the others.
  absl::Status Open();
  // Empty if there is none. A file is read at most once a second, unless `fresh`.
  std::string Get(bool fresh = false);

 private:
  absl::Status Read();

  const std::string path_;
  std::mutex mutex_;
  std::string token_;
  std::chrono::steady_clock::time_point read_;
};

}  // namespace blockscale
