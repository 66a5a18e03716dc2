// A gRPC server behind a Listener.
#pragma once

#include <grpcpp/grpcpp.h>

#include "server/limits.h"
#include "server/listener.h"

namespace blockscale::server {

// It answers grpc.health.v1 and reflection, and `service` if there is one.
class Endpoint {
 public:
  struct Options {
    Address address;
    std::shared_ptr<grpc::ServerCredentials> credentials;
    bool tls = false;
    Limits limits;
    grpc::Service* service = nullptr;
  };
  static absl::StatusOr<std::unique_ptr<Endpoint>> Start(const Options& options);
  ~Endpoint();

  Listener& listener() { return *listener_; }
  // Of the service blockscale.v1.Blockscale.
  void SetReady(bool ready);
  // Call it twice a second.
  void KeepAwake();
  // Takes no more calls, runs `await_calls`, and then cancels those that are left.
  void Stop(const std::function<void()>& await_calls);

 private:
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<grpc::Channel> own_channel_;
};

}  // namespace blockscale::server
