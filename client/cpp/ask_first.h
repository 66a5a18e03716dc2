// A unary call that holds its request back until the server has room for it.
#pragma once

#include <grpcpp/grpcpp.h>

namespace blockscale {

// A request that is refused unread never travels, and any other takes a round trip more. If no
// answer comes within `patience`, as through a proxy that waits for the body, it goes anyway.
grpc::Status CallAskingFirst(const std::shared_ptr<grpc::Channel>& channel, const std::string& path,
                             grpc::ClientContext& context, const grpc::ByteBuffer& request,
                             grpc::ByteBuffer& reply,
                             std::chrono::milliseconds patience = std::chrono::milliseconds(50));

}  // namespace blockscale
