// The connections to a client's servers, and the choice among them.
#pragma once

#include <grpcpp/grpcpp.h>

#include <mutex>

#include "client/cpp/client.h"

namespace blockscale {

// Where a call may go.
struct Route {
  // If set, the one server process that can take it, as Figures.instance names it.
  std::string instance;
  // It makes something that stays on the server, so it goes where the client's others did.
  bool home = false;
  bool small = false;
};

// One connection. Behind a balancer, each may lead to a process of its own.
struct Link {
  grpc::Status Call(const char* path, grpc::ClientContext& context, const grpc::ByteBuffer& request,
                    grpc::ByteBuffer& reply) const;

  std::string target;
  std::shared_ptr<grpc::Channel> channel;
  bool takes_small = false;
  bool takes_large = false;

  // These are the pool's.
  int in_flight = 0;
  bool failed = false;
  std::string instance;  // Empty until it has answered.
};

// Thread-safe.
class Servers {
 public:
  static absl::StatusOr<std::unique_ptr<Servers>> Open(const std::string& address,
                                                       const ClientOptions& options);
  Servers(std::vector<std::string> names, ClientOptions options)
      : names_(std::move(names)), options_(std::move(options)) {}

  // Asks one server after another, until one is serving.
  absl::Status CheckHealth(std::chrono::system_clock::time_point deadline);

  // The least busy of the links that suit. Give it back with Finished.
  std::shared_ptr<Link> Choose(const Route& route);
  // `instance` is who answered, if anyone did.
  void Finished(Link& link, bool lost, const std::string& instance);
  // Whether some link that works leads to the instance, or has yet to say where it leads.
  bool MayReach(const std::string& instance) const;
  // The servers not known to be down.
  int working() const;

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Resolve();
  void AddLinks(const std::string& target, const std::string& name);

  const std::vector<std::string> names_;
  const ClientOptions options_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::shared_ptr<Link> home_;
  size_t turn_ = 0;
  Clock::time_point resolved_;
};

}  // namespace blockscale
