#include "server/call.h"

#include "server/listener.h"
#include "server/log.h"

namespace blockscale::server {
namespace {

class Call : public Reactor, public Job {
 public:
  Call(const CallServices& services, grpc::CallbackServerContext& context, const Method& method)
      : services_(services), context_(context) {
    record_.method = method.name;
    record_.kernel = kNoKernel;
    record_.peer = context_.peer();
    deadline = context_.deadline();
    record_.status = Enter();
    if (record_.status.ok()) execution_.emplace(services_.environment, method, record_);
    open_ = services_.open_calls.Add(context_, UnixSocketOf(record_.peer));
    // gRPC starts nothing until it has been given this reactor.
    if (record_.status.ok()) {
      if (context_.client_metadata().contains(kAskHeader)) {
        context_.AddInitialMetadata(kGoAheadHeader, "1");
        StartSendInitialMetadata();
      }
      StartRead(&buffer_);
    } else {
      Done();
    }
    Publish();
  }

  void OnReadDone(bool ok) override {
    Acquire();
    services_.open_calls.SetWaiting(open_, false);
    start_ = Clock::now();
    // gRPC has answered already if the message was too large, or the call cancelled.
    if (!ok) {
      Publish();
      return Finish({grpc::INVALID_ARGUMENT, "the call has no request"});
    }
    const absl::StatusOr<std::optional<Demand>> demand = Plan();
    if (!demand.ok() || !demand->has_value()) return End(demand.status());
    stage_start_ = Clock::now();
    // Once it is accepted, the call is done or a worker owns it.
    if (const absl::Status status = services_.admission.Submit(*this, **demand); !status.ok())
      Refuse(status);
  }

  bool Work(Stream& stream) override {
    stream.Watch(&cancelled_);
    record_.status = EndStage(Stage::kQueue);
    if (record_.status.ok())
      record_.status = execution_->Run(stream, std::bind_front(&Call::EndStage, this));
    stream.Watch(nullptr);
    if (absl::IsCancelled(record_.status)) record_.status = WhyCancelled();
    return record_.status.ok();
  }

  void Refuse(const absl::Status& status) override { End(WithHint(status)); }

  void Done() override {
    if (record_.status.ok()) record_.status = execution_->WriteReply(buffer_);
    // Frees its tensors and regions before the client can ask for their memory again.
    execution_.reset();
    record_.seconds = Seconds(Clock::now() - start_).count();
    services_.metrics.Count(record_);
    // Finishing may delete this, and the client need not wait for the log.
    const CallRecord record = record_;
    if (record.status.ok()) {
      services_.open_calls.SetWaiting(open_, true);
      Publish();
      StartWriteAndFinish(&buffer_, {}, grpc::Status::OK);
    } else {
      context_.AddTrailingMetadata(kInstanceTrailer, services_.environment.names.instance());
      Publish();
      Finish({static_cast<grpc::StatusCode>(record.status.code()),
              std::string(record.status.message())});
    }
    LogCall(record);
  }

  // gRPC calls this at the deadline too.
  void OnCancel() override {
    Acquire();
    cancelled_ = true;
    if (services_.admission.Withdraw(*this)) End(EndStage(Stage::kQueue));
    Publish();
  }

  // Only now has a slow reader taken its reply.
  void OnDone() override {
    Acquire();
    missed_deadline = absl::IsDeadlineExceeded(record_.status);
    services_.admission.Leave(*this);
    OpenCalls& open_calls = services_.open_calls;
    const OpenCalls::Handle open = open_;
    delete this;
    open_calls.Remove(open);
  }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Enter() {
    BS_ASSIGN_OR_RETURN(record_.client, services_.authenticator.Identify(context_, record_.peer));
    // Clients without a name cannot be told apart, so each of their connections gets a share.
    client = record_.client.empty() ? record_.peer : record_.client;
    const auto& metadata = context_.client_metadata();
    if (const auto found = metadata.find(kBytesHeader); found != metadata.end()) {
      const int64_t limit = services_.environment.limits.max_message_bytes;
      int64_t bytes = 0;
      if (!absl::SimpleAtoi({found->second.data(), found->second.size()}, &bytes) || bytes < 0)
        return Invalid(kBytesHeader, " is not a number of bytes");
      if (bytes > limit) {
        return absl::ResourceExhaustedError(
            absl::StrCat("the request of ", bytes, " bytes is larger than max ", limit));
      }
      declared_bytes_ = bytes;
    }
    return WithHint(services_.admission.Enter(*this, declared_bytes_.value_or(0)));
  }

  absl::StatusOr<std::optional<Demand>> Plan() {
    const auto bytes = static_cast<int64_t>(buffer_.Length());
    if (bytes <= declared_bytes_.value_or(bytes)) return execution_->Plan(buffer_);
    return Invalid("the request has ", bytes, " bytes, more than ", kBytesHeader, " says");
  }

  // For what Admission has said.
  absl::Status WithHint(absl::Status status) {
    if (absl::IsResourceExhausted(status)) {
      context_.AddTrailingMetadata(kRetryTrailer,
                                   absl::StrCat(services_.admission.RetryHint().count()));
    }
    return status;
  }

  void End(const absl::Status& status) {
    record_.status = status;
    Done();
  }

  // Times the stage, and fails if nobody waits for the call any more.
  absl::Status EndStage(Stage stage) {
    const Clock::time_point now = Clock::now();
    record_.stage_seconds[stage] = Seconds(now - std::exchange(stage_start_, now)).count();
    const bool wanted = !cancelled_ && std::chrono::system_clock::now() < deadline;
    return wanted ? absl::OkStatus() : WhyCancelled();
  }

  absl::Status WhyCancelled() const {
    // A client cancels at its deadline, which gRPC has rounded up on the way here.
    constexpr std::chrono::milliseconds kRounding(20);
    if (std::chrono::system_clock::now() + kRounding >= deadline) {
      return absl::DeadlineExceededError("the call's deadline passed");
    }
    return absl::CancelledError("the call was cancelled");
  }

  // gRPC orders a call's reactions with atomics that ThreadSanitizer does not see. These repeat it.
  void Publish() { handoff_.fetch_add(1, std::memory_order_release); }
  void Acquire() const { std::ignore = handoff_.load(std::memory_order_acquire); }

  const CallServices& services_;
  grpc::CallbackServerContext& context_;
  OpenCalls::Handle open_;
  std::optional<int64_t> declared_bytes_;
  grpc::ByteBuffer buffer_;  // The request, and later the reply.
  CallRecord record_;
  std::optional<Execution> execution_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point stage_start_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int> handoff_ = 0;
};

}  // namespace

Reactor* StartCall(const CallServices& services, grpc::CallbackServerContext& context,
                   const Method& method) {
  return new Call(services, context, method);
}

}  // namespace blockscale::server
