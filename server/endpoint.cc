#include "server/endpoint.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/server_posix.h>

#include <future>

#include "kernels/format/portable.h"

namespace blockscale::server {
namespace {

void SetLimits(grpc::ServerBuilder& builder, const Limits& limits, bool over_tcp) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  // A small message could inflate to any size before its length is checked.
  for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP})
    builder.SetCompressionAlgorithmSupportStatus(algorithm, false);
  // Bounds requests on their way in whose size was not declared. Past it gRPC resets streams.
  grpc::ResourceQuota quota;
  quota.Resize(Larger(limits.call_budget_bytes, 2 * limits.max_message_bytes)).SetMaxThreads(16);
  builder.SetResourceQuota(quota);
  // Our clients ping while they wait, to notice a host that has vanished.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000);
  if (!over_tcp) return;
  // Behind a balancer a client needs the connection that made a handle, while that lasts.
  const double idle_seconds = Smaller(limits.resident_ttl.count() + 60, 1e6);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS,
                             static_cast<int>(1000 * idle_seconds));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Start(const Options& options) {
  static std::once_flag plugins;
  std::call_once(plugins, [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
  auto endpoint = std::make_unique<Endpoint>();
  BS_ASSIGN_OR_RETURN(endpoint->listener_, Listener::Bind(options.address, options.limits));
  grpc::ServerBuilder builder;
  SetLimits(builder, options.limits, !options.address.is_unix());
  if (options.service != nullptr) builder.RegisterService(options.service);
  const std::shared_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor =
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          options.credentials);
  endpoint->server_ = builder.BuildAndStart();
  if (endpoint->server_ == nullptr) return absl::InternalError("gRPC did not start");
  endpoint->own_channel_ = endpoint->server_->InProcessChannel({});
  endpoint->SetReady(true);
  const bool by_descriptor = options.address.is_unix() && !options.tls;
  endpoint->listener_->Start(
      [acceptor, by_descriptor, server = endpoint->server_.get()](int listener, int connection) {
        if (by_descriptor) return grpc::AddInsecureChannelFromFd(server, connection);
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
        parameters.listener_fd = listener;
        parameters.fd = connection;
        acceptor->HandleNewConnection(&parameters);
      });
  return endpoint;
}

Endpoint::~Endpoint() {
  Stop([] {});
}

void Endpoint::SetReady(bool ready) {
  server_->GetHealthCheckService()->SetServingStatus("blockscale.v1.Blockscale", ready);
}

// After a second without a call, the threads of gRPC 1.51 sleep for 100 ms and hear nothing.
void Endpoint::KeepAwake() {
  if (server_ == nullptr) return;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  const grpc::Slice empty;
  grpc::ByteBuffer reply;
  std::ignore = grpc::internal::BlockingUnaryCall(
      own_channel_.get(), {"/grpc.health.v1.Health/Check", grpc::internal::RpcMethod::NORMAL_RPC},
      &context, grpc::ByteBuffer(&empty, 1), &reply);
}

void Endpoint::Stop(const std::function<void()>& await_calls) {
  if (server_ == nullptr) return;
  server_->GetHealthCheckService()->Shutdown();
  listener_->Close();
  own_channel_.reset();
  // Shutdown also waits for idle clients to answer its GOAWAY, which they may never do.
  auto stopped = std::async(std::launch::async, [this] { server_->Shutdown(); });
  constexpr std::chrono::milliseconds kLastBytes(100);
  while (stopped.wait_for(kLastBytes) != std::future_status::ready) {
    await_calls();
    if (stopped.wait_for(kLastBytes) != std::future_status::ready)
      grpc_server_cancel_all_calls(server_->c_server());
  }
  server_.reset();
}

}  // namespace blockscale::server
