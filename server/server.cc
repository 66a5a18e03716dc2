#include "server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include "blockscale/v1/blockscale.grpc.pb.h"
#include "server/address.h"
#include "server/log.h"
#include "server/service.h"

namespace blockscale::server {
namespace {

class GrpcServer : public Server {
 public:
  GrpcServer(Backend& backend, std::unique_ptr<Admission> admission, const ServerOptions& options)
      : environment_{backend, options.limits, {options.kernel}, options.gpu_ipc},
        admission_(std::move(admission)),
        metrics_(backend.info(), [this] { return ReadLoad(); }),
        service_(NewService({environment_, *admission_, metrics_})) {}

  ~GrpcServer() override { GrpcServer::Drain({}); }

  absl::Status ServeMetrics(Address address) {
    if (address.is_unix()) return Invalid("metrics need HOST:PORT");
    BS_ASSIGN_OR_RETURN(address.port, metrics_.Expose(address.ToString()));
    metrics_address_ = address.ToString();
    return absl::OkStatus();
  }

  absl::Status ServeRegions(const std::string& name) {
    if (name == "off") return absl::OkStatus();
    return environment_.regions.Listen(name == "auto" ? "@blockscale-" + RandomHex(16) : name);
  }

  absl::Status Listen(Address address) {
    static std::once_flag plugins;
    std::call_once(plugins, [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
    // By default a second server would share the port unnoticed.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Our clients ping while they wait, to notice a host that has vanished.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
    builder.SetMaxReceiveMessageSize(static_cast<int>(environment_.limits.max_message_bytes));
    builder.RegisterService(service_.get());
    if (!address.IsLiveUnixSocket()) server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", Quoted(address.ToString()), "; is it in use?"));
    }
    server_->GetHealthCheckService()->SetServingStatus(v1::Blockscale::service_full_name(), true);
    if (!address.is_unix()) address.port = port;
    address_ = address.ToString();
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }
  const std::string& metrics_address() const override { return metrics_address_; }
  void Tidy() override { environment_.store.DropExpired(); }

  void Drain(std::chrono::duration<double> grace) override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::duration_cast<std::chrono::milliseconds>(grace));
    server_.reset();
    environment_.regions.Close();
  }

 private:
  Load ReadLoad() const {
    const Admission::Counts counts = admission_->counts();
    Load load{counts.running, counts.queued, environment_.backend.MemoryByPool()};
    load.memory_by_pool["calls"] = counts.bytes;
    load.memory_by_pool["resident"] = environment_.store.used_bytes();
    load.memory_by_pool["regions"] = environment_.regions.host_bytes();
    load.regions = environment_.regions.count();
    return load;
  }

  Environment environment_;
  const std::unique_ptr<Admission> admission_;
  Metrics metrics_;
  const std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
  std::string metrics_address_ = "off";
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Backend& backend,
                                                      const ServerOptions& options) {
  BS_ASSIGN_OR_RETURN(const Address address,
                      Within("--listen", Address::Parse(options.listen, options.insecure)));
  if (const std::set<std::string> names = backend.KernelNames();
      !options.kernel.empty() && !names.contains(options.kernel)) {
    return Invalid("--kernel ", Quoted(options.kernel),
                   " is not one of this device's: ", absl::StrJoin(names, ", "));
  }
  BS_RETURN_IF_ERROR(LogDropped(SelfTest(backend)));
  BS_ASSIGN_OR_RETURN(auto admission, Admission::Start(backend, options.limits));
  auto server = std::make_unique<GrpcServer>(backend, std::move(admission), options);
  BS_RETURN_IF_ERROR(Within("--region-listen", server->ServeRegions(options.region_listen)));
  if (options.metrics_listen != "off") {
    BS_ASSIGN_OR_RETURN(
        const Address metrics,
        Within("--metrics-listen", Address::Parse(options.metrics_listen, options.insecure)));
    BS_RETURN_IF_ERROR(server->ServeMetrics(metrics));
  }
  BS_RETURN_IF_ERROR(server->Listen(address));
  return server;
}

}  // namespace blockscale::server
