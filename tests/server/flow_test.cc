// Queueing, deadlines, cancellation and draining, with a kernel that runs until it is let go.
#include <grpcpp/generic/generic_stub.h>

#include <future>
#include <thread>

#include "tests/server/held_backend.h"
#include "tests/server/test_server.h"

namespace blockscale {
namespace {

constexpr const char* kRunning = "blockscale_in_flight_requests";
constexpr const char* kCallBytes = R"(blockscale_memory_bytes{pool="calls"})";
constexpr const char* kQueued = "blockscale_queued_requests";

class Flow : public testing::Test {
 protected:
  Flow() { holding_ = true; }
  ~Flow() override { holding_ = false; }

  std::future<absl::Status> Begin(grpc::ClientContext* context = nullptr) {
    return std::async(std::launch::async, [this, context] {
      return server_.Call(&Stub::Quantize, request_, context).status();
    });
  }

  std::future<absl::Status> BeginAndAwait(const char* gauge,
                                          grpc::ClientContext* context = nullptr) {
    std::future<absl::Status> call = Begin(context);
    server_.AwaitMetric(gauge, 1);
    return call;
  }

  void AwaitCounted(const char* code, int count) const {
    server_.AwaitMetric(absl::StrCat(R"(blockscale_requests_total{code=")", code,
                                     R"(",format="mxfp8",method="Quantize"})"),
                        count);
  }

  std::atomic<bool> holding_ = false;
  std::atomic<bool> throwing_ = false;
  v1::QuantizeRequest request_ = QuantizeRequestOf(Constant({64, 32}, 1), RecipeOf("format=mxfp8"));
  TestServer server_{server::Limits{.max_message_bytes = 4 << 20,
                                    .workers = 1,
                                    .max_queued_calls = 1,
                                    .call_budget_bytes = 5 << 19,
                                    .small_call_bytes = 1000},
                     NewHeldBackend(holding_, [this] {
                       if (throwing_) throw std::bad_alloc();
                     })};
};

TEST_F(Flow, AFullQueueRefusesAtOnceAndSmallCallsPassIt) {
  auto running = BeginAndAwait(kRunning);
  auto queued = BeginAndAwait(kQueued);
  EXPECT_THAT(Begin().get(), Refused(absl::StatusCode::kResourceExhausted, "queue"));
  EXPECT_TRUE(server_.Call(&Stub::Describe, v1::DescribeRequest()).ok());
  Must(server_.Call(&Stub::Quantize,
                    QuantizeRequestOf(Constant({1, 32}, 1), RecipeOf("format=nvfp4"))));
  holding_ = false;
  EXPECT_EQ(running.get(), absl::OkStatus());
  EXPECT_EQ(queued.get(), absl::OkStatus());
}

TEST_F(Flow, MemoryIsBudgeted) {
  const auto of_rows = [](int64_t rows) {
    return QuantizeRequestOf(Constant({rows, 1024}, 1), RecipeOf("format=mxfp8"));
  };
  EXPECT_THAT(server_.Call(&Stub::Quantize, of_rows(2100)),
              Refused(absl::StatusCode::kResourceExhausted, "larger than max"));
  EXPECT_THAT(server_.Call(&Stub::Quantize, of_rows(1024)),
              Refused(absl::StatusCode::kOutOfRange, "bands"));
  request_ = of_rows(384);
  auto running = BeginAndAwait(kRunning);
  EXPECT_THAT(Begin().get(), Refused(absl::StatusCode::kResourceExhausted, "budget"));
  holding_ = false;
  EXPECT_EQ(running.get(), absl::OkStatus());
  server_.AwaitMetric(kCallBytes, 0);
  EXPECT_EQ(Begin().get(), absl::OkStatus());
}

TEST_F(Flow, CancellingFreesAQueuedCallsPlaceAndStopsARunningOne) {
  grpc::ClientContext first;
  grpc::ClientContext second;
  auto running = BeginAndAwait(kRunning, &first);
  auto queued = BeginAndAwait(kQueued, &second);
  second.TryCancel();
  AwaitCounted("CANCELLED", 1);
  EXPECT_EQ(server_.Metric(kQueued), 0);
  EXPECT_EQ(server_.Metric(kRunning), 1);
  first.TryCancel();
  AwaitCounted("CANCELLED", 2);
  EXPECT_TRUE(absl::IsCancelled(running.get()) && absl::IsCancelled(queued.get()));
  EXPECT_EQ(server_.Metric(kRunning), 0);
}

TEST_F(Flow, ADeadlineStopsTheKernel) {
  Must(server_.Call(&Stub::Describe, v1::DescribeRequest()));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::milliseconds(500));
  EXPECT_TRUE(absl::IsDeadlineExceeded(Begin(&context).get()));
  AwaitCounted("DEADLINE_EXCEEDED", 1);
  EXPECT_EQ(server_.Metric(kRunning), 0);
}

TEST_F(Flow, DrainingFinishesWhatWasAdmittedAndTakesNoMore) {
  auto running = BeginAndAwait(kRunning);
  auto queued = BeginAndAwait(kQueued);
  const std::jthread drain([this] { server_.server().Drain(std::chrono::minutes(1)); });
  while (server_.Call(&Stub::Describe, v1::DescribeRequest()).ok()) std::this_thread::yield();
  holding_ = false;
  EXPECT_EQ(running.get(), absl::OkStatus());
  EXPECT_EQ(queued.get(), absl::OkStatus());
}

TEST_F(Flow, DrainingCancelsWhatOutlastsTheGrace) {
  auto running = BeginAndAwait(kRunning);
  server_.server().Drain(std::chrono::milliseconds(10));
  EXPECT_FALSE(running.get().ok());
}

TEST_F(Flow, AFailedAllocationFailsOnlyItsCall) {
  holding_ = false;
  throwing_ = true;
  EXPECT_THAT(Begin().get(), Refused(absl::StatusCode::kResourceExhausted, "memory"));
  throwing_ = false;
  EXPECT_EQ(Begin().get(), absl::OkStatus());
}

TEST(SlowReader, KeepsItsReplyInTheBudget) {
  TestServer server;
  v1::DownloadRequest request;
  request.set_handle(Must(server.NewClient().Upload(RefOf(Constant({4096, 4096}, 0)))));
  request.set_part(v1::PART_DATA);
  server.AwaitMetric(kCallBytes, 0);
  // A stream that is never read from leaves the reply waiting on flow control.
  grpc::TemplatedGenericStub<v1::DownloadRequest, v1::DownloadResponse> stub(
      grpc::CreateChannel(server.server().address(), grpc::InsecureChannelCredentials()));
  grpc::ClientContext context;
  grpc::CompletionQueue queue;
  const auto call = stub.PrepareCall(&context, "/blockscale.v1.Blockscale/Download", &queue);
  void* tag = nullptr;
  bool ok = false;
  call->StartCall(nullptr);
  ASSERT_TRUE(queue.Next(&tag, &ok) && ok);
  call->WriteLast(request, {}, nullptr);
  ASSERT_TRUE(queue.Next(&tag, &ok) && ok);
  server.AwaitMetric(R"(blockscale_requests_total{code="OK",format="",method="Download"})", 1);
  EXPECT_GE(server.Metric(kCallBytes), 32 << 20);
  context.TryCancel();
  server.AwaitMetric(kCallBytes, 0);
}

}  // namespace
}  // namespace blockscale
