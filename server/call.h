// The one flow of every RPC: receive, plan, admit, stage in, run, stage out, reply. It applies
// deadlines and cancellation, and gives each call its figures, metrics and log line.
#pragma once

#include <grpcpp/grpcpp.h>

#include "server/admission.h"
#include "server/metrics.h"
#include "server/operation.h"

namespace blockscale::server {

// A method's request and reply.
class Messages {
 public:
  virtual ~Messages() = default;
  virtual google::protobuf::Message& request() = 0;
  virtual google::protobuf::Message& response() = 0;
  virtual v1::Figures& figures() = 0;
  virtual std::unique_ptr<Operation> NewOperation(CallIo& io) = 0;
};

struct CallServices {
  Environment& environment;
  Admission& admission;
  Metrics& metrics;
};

// A unary method is served as a stream, so that the server decides when to read the request.
using Reactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Returns a reactor that deletes itself.
Reactor* StartCall(const CallServices& services, grpc::CallbackServerContext& context,
                   const char* method, std::unique_ptr<Messages> messages);

}  // namespace blockscale::server
