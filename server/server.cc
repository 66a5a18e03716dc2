#include "server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include "blockscale/v1/blockscale.grpc.pb.h"
#include "server/address.h"
#include "server/call.h"
#include "server/log.h"

namespace blockscale::server {
namespace {

class Service : public v1::Blockscale::CallbackService {
 public:
  Service(Environment& environment, Admission& admission, Metrics& metrics)
      : environment_(environment), admission_(admission), metrics_(metrics) {}

#define BS_METHOD(Name)                                                                          \
  grpc::ServerUnaryReactor* Name(grpc::CallbackServerContext* context,                           \
                                 const v1::Name##Request* request, v1::Name##Response* response) \
      override {                                                                                 \
    return StartCall(environment_, admission_, metrics_, *context, #Name,                        \
                     {*request, *response, *response->mutable_figures()},                        \
                     NewOperation(environment_, *request, *response));                           \
  }
  BS_METHOD(Quantize)
  BS_METHOD(Dequantize)
  BS_METHOD(Gemm)
  BS_METHOD(Convert)
  BS_METHOD(Amax)
  BS_METHOD(Describe)
  BS_METHOD(Upload)
  BS_METHOD(Download)
  BS_METHOD(Release)
#undef BS_METHOD

 private:
  Environment& environment_;
  Admission& admission_;
  Metrics& metrics_;
};

class GrpcServer : public Server {
 public:
  GrpcServer(Backend& backend, std::vector<std::unique_ptr<Stream>> streams, const Limits& limits,
             const std::string& kernel)
      : store_(backend, limits),
        environment_{backend, store_, limits, {kernel}},
        admission_(std::move(streams), limits),
        metrics_(backend.info(), [this] { return ReadLoad(); }),
        service_(environment_, admission_, metrics_) {}

  ~GrpcServer() override { GrpcServer::Drain({}); }

  absl::Status ServeMetrics(Address address) {
    if (address.is_unix()) return Invalid("metrics need HOST:PORT");
    BS_ASSIGN_OR_RETURN(address.port, metrics_.Expose(address.ToString()));
    metrics_address_ = address.ToString();
    return absl::OkStatus();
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
    builder.SetMaxReceiveMessageSize(static_cast<int>(environment_.limits.max_message_bytes));
    builder.RegisterService(&service_);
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
  void Tidy() override { store_.DropExpired(); }

  void Drain(std::chrono::duration<double> grace) override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::duration_cast<std::chrono::milliseconds>(grace));
    server_.reset();
  }

 private:
  Load ReadLoad() const {
    const Admission::Counts counts = admission_.counts();
    Load load{counts.running, counts.queued, environment_.backend.MemoryByPool()};
    load.memory_by_pool["calls"] = counts.bytes;
    load.memory_by_pool["resident"] = store_.used_bytes();
    return load;
  }

  Store store_;
  Environment environment_;
  Admission admission_;
  Metrics metrics_;
  Service service_;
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
  std::vector<std::unique_ptr<Stream>> streams(options.limits.workers);
  for (std::unique_ptr<Stream>& stream : streams) {
    BS_ASSIGN_OR_RETURN(stream, backend.NewStream());
  }
  auto server =
      std::make_unique<GrpcServer>(backend, std::move(streams), options.limits, options.kernel);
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
