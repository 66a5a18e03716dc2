// Who a call is from.
#pragma once

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "server/server.h"
#include "server/tokens.h"

namespace blockscale::server {

// With TLS, the files are read again each second.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const Security& security);

class Authenticator {
 public:
  explicit Authenticator(Security security) : security_(std::move(security)) {}

  // Once, before any call.
  absl::Status ReadTokens();
  // Takes up a change once it has seen it twice, so never half of one. From one thread at a time.
  void RefreshTokens();

  // "token:NAME", "certificate:SUBJECT" or "uid:N"; empty on loopback TCP without either of the
  // first two. Thread-safe.
  absl::StatusOr<std::string> Identify(const grpc::CallbackServerContext& context,
                                       const std::string& peer) const;

 private:
  absl::StatusOr<std::string> ByToken(const grpc::CallbackServerContext& context) const;

  const Security security_;
  mutable std::mutex mutex_;
  Tokens tokens_;
  absl::StatusOr<Tokens> last_read_;
  int times_read_ = 0;
};

}  // namespace blockscale::server
