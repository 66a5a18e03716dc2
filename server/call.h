// The one flow of every RPC: authenticate, admit, receive, plan, queue, run, reply. It applies
// deadlines and cancellation, and gives each call its metrics and log line.
#pragma once

#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>

#include "server/authenticator.h"
#include "server/execution.h"
#include "server/metrics.h"
#include "server/open_calls.h"

namespace blockscale::server {

struct CallServices {
  Environment& environment;
  const Authenticator& authenticator;
  Admission& admission;
  OpenCalls& open_calls;
  Metrics& metrics;
};

// blockscale.v1.Blockscale
std::unique_ptr<grpc::Service> NewService(const CallServices& services);

}  // namespace blockscale::server
