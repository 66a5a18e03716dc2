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

class Call : public Reactor, public Job {
 public:
  Call(const CallServices& services, grpc::CallbackServerContext& context, const char* method,
       std::unique_ptr<Messages> messages)
      : environment_(services.environment),
        admission_(services.admission),
        metrics_(services.metrics),
        context_(context),
        messages_(std::move(messages)),
        io_(std::in_place, environment_, "") {
    record_.method = method;
    record_.kernel = kNoKernel;
    record_.peer = context_.peer();
    StartRead(&buffer_);
  }

  void OnReadDone(bool ok) override {
    start_ = Clock::now();
    // gRPC has answered already if the message was too large, or the call cancelled.
    if (!ok) return Finish({grpc::INVALID_ARGUMENT, "the call has no request"});
    record_.request_bytes = static_cast<int64_t>(buffer_.Length());
    absl::Status status = Guarded([this] { return Plan(); });
    if (status.ok() && operation_->needs_worker) {
      stage_start_ = Clock::now();
      const int64_t scratch = operation_->scratch_bytes + io_->scratch_bytes();
      // The request is there twice while it is being staged.
      charge_ = 2 * record_.request_bytes + io_->inbound().message_bytes() +
                operation_->reply_bytes + scratch;
      const int64_t work =
          std::max({operation_->work, record_.request_bytes, operation_->reply_bytes, scratch});
      status = admission_.Submit(*this, charge_, work);
      if (status.ok()) return;  // It is done, or a worker owns it.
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
    if (!record_.status.ok() && io_->writes_shared_memory()) {
      record_.status = {
          record_.status.code(),
          absl::StrCat(record_.status.message(), "; the output slices may be partly written")};
    }
  }

  void Done() override {
    if (operation_ != nullptr) {
      record_.format = operation_->format;
      record_.subject = operation_->subject;
    }
    if (record_.status.ok()) record_.status = Guarded([this] { return WriteReply(); });
    // Frees its tensors and regions before the client can ask for their memory again.
    operation_.reset();
    io_.reset();
    messages_.reset();
    record_.seconds = SecondsBetween(start_, Clock::now());
    metrics_.Count(record_);
    // Finishing may delete this, and the client need not wait for the log.
    const CallRecord record = std::move(record_);
    if (record.status.ok()) {
      StartWriteAndFinish(&buffer_, {}, grpc::Status::OK);
    } else {
      context_.AddTrailingMetadata(kInstanceTrailer, environment_.names.instance());
      Finish({static_cast<grpc::StatusCode>(record.status.code()),
              std::string(record.status.message())});
    }
    LogCall(record);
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
    BS_RETURN_IF_ERROR(
        io_->inbound().Decode(buffer_, UnknownFields::kRefuse, messages_->request()));
    operation_ = messages_->NewOperation(*io_);
    BS_RETURN_IF_ERROR(operation_->Plan());
    BS_RETURN_IF_ERROR(io_->CheckOverlaps());
    const int64_t limit = environment_.limits.max_message_bytes;
    if (operation_->reply_bytes <= limit) return absl::OkStatus();
    return absl::OutOfRangeError(absl::StrCat("the reply would have ", operation_->reply_bytes,
                                              " bytes, and the limit is ", limit,
                                              "; cut the call into bands"));
  }

  absl::Status RunStages(Stream& stream) {
    BS_RETURN_IF_ERROR(EndStage(Stage::kQueue));
    Runner runner(environment_.backend, stream, environment_.kernel);
    BS_RETURN_IF_ERROR(io_->AwaitExporters(stream));
    BS_RETURN_IF_ERROR(operation_->StageIn(runner));
    io_->inbound().FreePayloads();
    BS_RETURN_IF_ERROR(stream.Synchronize());
    BS_RETURN_IF_ERROR(EndStage(Stage::kCopyIn));
    BS_RETURN_IF_ERROR(operation_->Run(runner));
    BS_RETURN_IF_ERROR(stream.Synchronize());
    record_.kernel = runner.kernel_used();
    BS_RETURN_IF_ERROR(EndStage(Stage::kKernel));
    BS_RETURN_IF_ERROR(io_->Finish(stream));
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

  absl::Status WriteReply() {
    std::vector<grpc::Slice> reply = io_->outbound().Encode(messages_->response());
    for (const grpc::Slice& slice : reply) record_.reply_bytes += std::ssize(slice);
    // Serialised messages merge when they are joined.
    messages_->response().Clear();
    v1::Figures& figures = messages_->figures();
    figures.set_queue_seconds(record_.stage_seconds[Stage::kQueue].value_or(0));
    figures.set_copy_in_seconds(record_.stage_seconds[Stage::kCopyIn].value_or(0));
    figures.set_kernel_seconds(record_.stage_seconds[Stage::kKernel].value_or(0));
    figures.set_copy_out_seconds(record_.stage_seconds[Stage::kCopyOut].value_or(0));
    figures.set_request_bytes(record_.request_bytes);
    figures.set_reply_bytes(record_.reply_bytes);
    figures.set_device(environment_.backend.info().backend);
    figures.set_kernel(record_.kernel);
    figures.set_instance(environment_.names.instance());
    reply.emplace_back(messages_->response().SerializeAsString());
    grpc::ByteBuffer(reply.data(), reply.size()).Swap(&buffer_);
    return absl::OkStatus();
  }

  Environment& environment_;
  Admission& admission_;
  Metrics& metrics_;
  grpc::CallbackServerContext& context_;
  grpc::ByteBuffer buffer_;  // The request, and later the reply.
  std::unique_ptr<Messages> messages_;
  std::optional<CallIo> io_;
  std::unique_ptr<Operation> operation_;
  CallRecord record_;
  Clock::time_point start_;
  Clock::time_point stage_start_;
  int64_t charge_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

Reactor* StartCall(const CallServices& services, grpc::CallbackServerContext& context,
                   const char* method, std::unique_ptr<Messages> messages) {
  return new Call(services, context, method, std::move(messages));
}

}  // namespace blockscale::server
