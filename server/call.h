// The one flow of every RPC: plan, admit, stage in, run, stage out, reply. It applies deadlines and
// cancellation, and gives each call its figures, metrics and log line.
#pragma once

#include <grpcpp/grpcpp.h>

#include "server/admission.h"
#include "server/metrics.h"
#include "server/operation.h"

namespace blockscale::server {

struct CallMessages {
  const google::protobuf::Message& request;
  google::protobuf::Message& response;
  v1::Figures& figures;  // In `response`.
};

// Returns a reactor that deletes itself.
grpc::ServerUnaryReactor* StartCall(Environment& environment, Admission& admission,
                                    Metrics& metrics, grpc::CallbackServerContext& context,
                                    const char* method, CallMessages messages,
                                    std::unique_ptr<Operation> operation);

}  // namespace blockscale::server
