#include "server/call.h"

#include "server/log.h"

namespace blockscale::server {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsBetween(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

// No request may end the process.
template <typename Step>
absl::Status Guarded(const Step& step) try {
  return step();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("the server is out of host memory");
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

class Call : public grpc::ServerUnaryReactor, public Job {
 public:
  Call(Environment& environment, Admission& admission, Metrics& metrics,
       grpc::CallbackServerContext& context, CallMessages messages,
       std::unique_ptr<Operation> operation)
      : environment_(environment),
        admission_(admission),
        metrics_(metrics),
        context_(context),
        messages_(messages),
        operation_(std::move(operation)) {}

  void Start(const char* method) {
    record_.method = method;
    record_.kernel = kNoKernel;
    record_.peer = context_.peer();
    record_.request_bytes = static_cast<int64_t>(messages_.request.ByteSizeLong());
    absl::Status status = Guarded([this] { return Plan(); });
    if (status.ok() && operation_->needs_worker) {
      stage_start_ = Clock::now();
      // gRPC makes a serialised copy of the reply.
      charge_ = record_.request_bytes + 2 * operation_->reply_bytes + operation_->scratch_bytes;
      status = admission_.Submit(*this, charge_);
      if (status.ok()) return;  // A worker owns the call now.
      charge_ = 0;
      if (absl::IsResourceExhausted(status)) context_.AddTrailingMetadata(kRetryTrailer, "10");
    }
    record_.status = status;
    Done();
  }

  void Work(Stream& stream) override {
    stream.Watch(&cancelled_);
    record_.status = Guarded([&] { return RunStages(stream); });
    stream.Watch(nullptr);
    if (absl::IsCancelled(record_.status)) record_.status = WhyCancelled();
  }

  void Done() override {
    record_.format = operation_->format;
    record_.subject = operation_->subject;
    operation_.reset();  // Frees its tensors before the client can ask for their memory again.
    const absl::Status status = record_.status;
    if (status.ok()) WriteFigures();
    record_.seconds = SecondsBetween(start_, Clock::now());
    metrics_.Count(record_);
    LogCall(record_);
    Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
  }

  // gRPC calls this at the deadline too.
  void OnCancel() override {
    cancelled_ = true;
    if (!admission_.Withdraw(*this)) return;
    record_.status = EndStage(Stage::kQueue);
    Done();
  }

  // Only now has a slow reader taken its reply.
  void OnDone() override {
    admission_.Release(charge_);
    delete this;
  }

 private:
  absl::Status Plan() {
    BS_RETURN_IF_ERROR(CheckKnownFields(messages_.request));
    BS_RETURN_IF_ERROR(operation_->Plan());
    const int64_t limit = environment_.limits.max_message_bytes;
    if (operation_->reply_bytes <= limit) return absl::OkStatus();
    return absl::OutOfRangeError(absl::StrCat("the reply would have ", operation_->reply_bytes,
                                              " bytes, and the limit is ", limit,
                                              "; cut the call into bands"));
  }

  absl::Status RunStages(Stream& stream) {
    BS_RETURN_IF_ERROR(EndStage(Stage::kQueue));
    Runner runner(environment_.backend, stream, environment_.kernel);
    BS_RETURN_IF_ERROR(operation_->StageIn(runner));
    BS_RETURN_IF_ERROR(stream.Synchronize());
    BS_RETURN_IF_ERROR(EndStage(Stage::kCopyIn));
    BS_RETURN_IF_ERROR(operation_->Run(runner));
    BS_RETURN_IF_ERROR(stream.Synchronize());
    record_.kernel = runner.kernel_used();
    BS_RETURN_IF_ERROR(EndStage(Stage::kKernel));
    BS_RETURN_IF_ERROR(runner.Finish());
    BS_RETURN_IF_ERROR(EndStage(Stage::kCopyOut));
    return operation_->Commit();
  }

  // Times the stage, and fails if nobody waits for the call any more.
  absl::Status EndStage(Stage stage) {
    const Clock::time_point now = Clock::now();
    record_.stage_seconds[stage] = SecondsBetween(std::exchange(stage_start_, now), now);
    const bool wanted = !cancelled_ && std::chrono::system_clock::now() < context_.deadline();
    return wanted ? absl::OkStatus() : WhyCancelled();
  }

  absl::Status WhyCancelled() const {
    // A client cancels at its deadline, which gRPC has rounded up on the way here.
    constexpr std::chrono::milliseconds kRounding(20);
    if (std::chrono::system_clock::now() + kRounding >= context_.deadline()) {
      return absl::DeadlineExceededError("the call's deadline passed");
    }
    return absl::CancelledError("the call was cancelled");
  }

  void WriteFigures() {
    record_.reply_bytes = static_cast<int64_t>(messages_.response.ByteSizeLong());
    v1::Figures& figures = messages_.figures;
    figures.set_queue_seconds(record_.stage_seconds[Stage::kQueue].value_or(0));
    figures.set_copy_in_seconds(record_.stage_seconds[Stage::kCopyIn].value_or(0));
    figures.set_kernel_seconds(record_.stage_seconds[Stage::kKernel].value_or(0));
    figures.set_copy_out_seconds(record_.stage_seconds[Stage::kCopyOut].value_or(0));
    figures.set_request_bytes(record_.request_bytes);
    figures.set_reply_bytes(record_.reply_bytes);
    figures.set_device(environment_.backend.info().backend);
    figures.set_kernel(record_.kernel);
  }

  Environment& environment_;
  Admission& admission_;
  Metrics& metrics_;
  grpc::CallbackServerContext& context_;
  CallMessages messages_;
  std::unique_ptr<Operation> operation_;
  CallRecord record_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point stage_start_;
  int64_t charge_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

grpc::ServerUnaryReactor* StartCall(Environment& environment, Admission& admission,
                                    Metrics& metrics, grpc::CallbackServerContext& context,
                                    const char* method, CallMessages messages,
                                    std::unique_ptr<Operation> operation) {
  auto* const call =
      new Call(environment, admission, metrics, context, messages, std::move(operation));
  call->Start(method);
  return call;
}

}  // namespace blockscale::server
