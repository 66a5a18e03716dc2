#include "client/cpp/ask_first.h"

#include <grpcpp/generic/generic_stub.h>

#include "proto/translate.h"

namespace blockscale {

grpc::Status CallAskingFirst(const std::shared_ptr<grpc::Channel>& channel, const std::string& path,
                             grpc::ClientContext& context, const grpc::ByteBuffer& request,
                             grpc::ByteBuffer& reply, std::chrono::milliseconds patience) {
  grpc::CompletionQueue queue;
  void* tag = nullptr;
  bool ok = false;
  // A step fails only with the call, and Finish tells why.
  const auto await_step = [&] { queue.Next(&tag, &ok); };

  context.AddMetadata(kAskHeader, "1");
  const auto call = grpc::GenericStub(channel).PrepareCall(&context, path, &queue);
  call->StartCall(nullptr);
  await_step();
  call->ReadInitialMetadata(nullptr);
  const bool answered = queue.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + patience) ==
                        grpc::CompletionQueue::GOT_EVENT;
  if (!answered || context.GetServerInitialMetadata().contains(kGoAheadHeader)) {
    call->WriteLast(request, {}, nullptr);
    await_step();
    if (!answered) await_step();
    call->Read(&reply, nullptr);
    await_step();
  }
  grpc::Status status;
  call->Finish(&status, nullptr);
  await_step();
  return status.ok() && !reply.Valid() ? grpc::Status(grpc::INTERNAL, "the call has no reply")
                                       : status;
}

}  // namespace blockscale
