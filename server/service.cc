#include "server/service.h"

#include <deque>

// For the handler classes that generated services use.
#include "blockscale/v1/blockscale.grpc.pb.h"

namespace blockscale::server {
namespace {

template <typename Request, typename Response>
class MessagesOf : public Messages {
 public:
  Request& request() override { return request_; }
  Response& response() override { return response_; }
  v1::Figures& figures() override { return *response_.mutable_figures(); }
  std::unique_ptr<Operation> NewOperation(CallIo& io) override {
    return server::NewOperation(io, request_, response_);
  }

 private:
  Request request_;
  Response response_;
};

// Built as protoc builds a raw callback service, but with every method a stream.
class Service : public grpc::Service {
 public:
  explicit Service(const CallServices& services) : services_(services) {
#define BS_METHOD(Name) Add<v1::Name##Request, v1::Name##Response>(#Name);
    BS_FOR_EACH_METHOD(BS_METHOD)
#undef BS_METHOD
  }

 private:
  template <typename Request, typename Response>
  void Add(const char* name) {
    namespace internal = grpc::internal;
    AddMethod(new internal::RpcServiceMethod(paths_.emplace_back(MethodPath(name)).c_str(),
                                             internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1,
                          new internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>(
                              [this, name](grpc::CallbackServerContext* context) {
                                return StartCall(services_, *context, name,
                                                 std::make_unique<MessagesOf<Request, Response>>());
                              }));
  }

  const CallServices services_;
  std::deque<std::string> paths_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewService(const CallServices& services) {
  return std::make_unique<Service>(services);
}

}  // namespace blockscale::server
