// A real server on a loopback port, in the test's own process.
#pragma once

#include "client/cpp/connection.h"
#include "server/server.h"
#include "tests/kernels/cases.h"

namespace blockscale {

class TestServer {
 public:
  // On the CPU back end unless given another.
  explicit TestServer(const server::Limits& limits = {},
                      std::unique_ptr<Backend> backend = nullptr);

  // Through the generated stub alone, as a caller in any language would.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, grpc::ClientContext* context = nullptr) {
    grpc::ClientContext own;
    Response response;
    const grpc::Status status =
        ((*stub_).*method)(context != nullptr ? context : &own, request, &response);
    if (status.ok()) return response;
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  }

  Client NewClient(int64_t band_bytes = ClientOptions{}.band_bytes) const {
    return Must(Client::Connect(server_->address(), {.band_bytes = band_bytes}));
  }

  server::Server& server() { return *server_; }
  // The value of the series that begins with `series`, as in `name{label="x"}`; 0 if there is none.
  double Metric(const std::string& series) const;
  // Polls until the series has this value.
  void AwaitMetric(const std::string& series, double value) const;

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<server::Server> server_;
  std::unique_ptr<Stub> stub_;
};

TensorRef RefOf(const HostTensor& tensor);
TensorRef RefOf(const HostQuantized& tensor);
HostQuantized ToHost(const TensorRef& tensor);

template <typename Message>
void WriteTensor(const TensorRef& tensor, Message* message) {
  WriteSpec(tensor.spec, message);
  for (const Part part : kParts) {
    std::ranges::copy(tensor.parts[part],
                      AllocatePart(part, std::ssize(tensor.parts[part]), message).begin());
  }
}

v1::QuantizeRequest QuantizeRequestOf(const HostTensor& input, const Recipe& recipe);

}  // namespace blockscale
