// Holding a request back until the server has room for it.
#include "client/cpp/ask_first.h"

#include <grpcpp/health_check_service_interface.h>

#include "tests/server/test_server.h"

namespace blockscale {
namespace {

using std::chrono::milliseconds;

// Gives `request` to Quantize within `timeout`.
absl::StatusOr<v1::QuantizeResponse> Ask(const std::string& address,
                                         const v1::QuantizeRequest& request, milliseconds patience,
                                         milliseconds timeout = std::chrono::minutes(1)) {
  const grpc::Slice bytes(request.SerializeAsString());
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout);
  context.AddMetadata(kBytesHeader, absl::StrCat(bytes.size()));
  grpc::ByteBuffer reply;
  const grpc::Status status =
      CallAskingFirst(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()),
                      MethodPath("Quantize"), context, {&bytes, 1}, reply, patience);
  if (!status.ok())
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  v1::QuantizeResponse response;
  EXPECT_TRUE(grpc::SerializationTraits<v1::QuantizeResponse>::Deserialize(&reply, &response).ok());
  return response;
}

// Answers a question with anything but a go-ahead, and each request with a busy refusal.
class BusyServer
    : public v1::Blockscale::WithStreamedUnaryMethod_Quantize<v1::Blockscale::Service> {
 public:
  BusyServer() {
    grpc::EnableDefaultHealthCheckService(true);
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_)
                  .RegisterService(this)
                  .BuildAndStart();
    server_->GetHealthCheckService()->SetServingStatus("blockscale.v1.Blockscale", true);
  }

  grpc::Status StreamedQuantize(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::QuantizeRequest, v1::QuantizeResponse>* stream) override {
    const bool asked = context->client_metadata().contains(kAskHeader);
    if (asked && waits_for_body) stream->SendInitialMetadata();
    v1::QuantizeRequest request;
    if ((!asked || waits_for_body) && stream->Read(&request)) ++bodies;
    context->AddTrailingMetadata(kRetryTrailer, "5");
    return {grpc::RESOURCE_EXHAUSTED, asked ? "busy when asked" : "busy unasked"};
  }

  std::string address() const { return absl::StrCat("127.0.0.1:", port_); }

  std::atomic<bool> waits_for_body = false;
  std::atomic<int> bodies = 0;

 private:
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

class AskFirst : public testing::Test {
 protected:
  static constexpr auto kBusy = absl::StatusCode::kResourceExhausted;
  static constexpr std::chrono::hours kForever{1};
  const HostTensor input_ = Normal({256, 512});
  const HostQuantized expected_ = Must(Reference().Quantize(input_, RecipeOf("format=mxfp8")));
  const v1::QuantizeRequest request_ = QuantizeRequestOf(input_, expected_.recipe);
};

TEST_F(AskFirst, TheAnswerIsTheSameWithTheGoAheadOrBeforeIt) {
  TestServer server;
  for (const milliseconds patience : {milliseconds(kForever), milliseconds(-1)}) {
    const v1::QuantizeResponse response = Must(Ask(server.server().address(), request_, patience));
    EXPECT_TRUE(Same(ToHost(RefOfMessage(response.output())), expected_));
  }
}

TEST_F(AskFirst, ARefusalBeforeTheRequestOrAfterItKeepsItsReason) {
  TestServer server({.max_message_bytes = 1 << 16});
  const std::string address = server.server().address();
  EXPECT_THAT(Ask(address, request_, kForever), Refused(kBusy, "larger than max"));
  EXPECT_TRUE(absl::IsInvalidArgument(Ask(address, {}, kForever).status()));
}

TEST_F(AskFirst, AnAnswerThatIsNoGoAheadKeepsTheRequestBack) {
  BusyServer server;
  server.waits_for_body = true;
  EXPECT_TRUE(absl::IsDeadlineExceeded(
      Ask(server.address(), request_, kForever, milliseconds(300)).status()));
  EXPECT_EQ(server.bodies, 0);
}

TEST_F(AskFirst, AClientDoesSoForLargeRequestsOnceItHasBeenRefused) {
  const BusyServer server;
  const Client client = Must(Client::Connect(server.address(), {.retry_when_busy = false}));
  const auto quantize = [&](const HostTensor& input) {
    OwnedTensor output =
        OwnedTensor::Zeros(TensorSpec::Quantized(expected_.recipe, RefOf(input).spec.shape));
    return client.Quantize(RefOf(input), expected_.recipe, output.Buffers());
  };
  EXPECT_THAT(quantize(input_), Refused(kBusy, "unasked"));
  EXPECT_THAT(quantize(Normal({1, 32})), Refused(kBusy, "unasked"));
  EXPECT_THAT(quantize(input_), Refused(kBusy, "when asked"));
}

}  // namespace
}  // namespace blockscale
