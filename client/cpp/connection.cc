#include "client/cpp/connection.h"

#include <climits>
#include <future>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"

namespace blockscale {
namespace {

std::shared_ptr<grpc::Channel> NewChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Tensors go to the address given, whatever proxy the environment names for the web.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A private server's socket is unlinked once connected, so the connection must be kept.
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, INT_MAX);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace

Connection::Connection(const std::string& address, ClientOptions options)
    : address_(address),
      options_(std::move(options)),
      stub_(v1::Blockscale::NewStub(NewChannel(address))) {}

absl::Status Connection::Retrying(
    const std::function<grpc::Status(grpc::ClientContext&)>& attempt) {
  using std::chrono::milliseconds;
  using std::chrono::system_clock;
  const auto deadline =
      system_clock::now() + std::chrono::duration_cast<std::chrono::microseconds>(options_.timeout);
  for (int longest_wait = 4;; longest_wait = Smaller(2 * longest_wait, 500)) {
    grpc::ClientContext context;
    context.set_deadline(deadline);
    const grpc::Status status = attempt(context);
    ++rpcs_;
    absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
    if (absl::IsUnavailable(result) || absl::IsDeadlineExceeded(result)) {
      return Within(absl::StrCat("no answer from a server at ", Quoted(address_)), result);
    }
    if (result.ok() || !context.GetServerTrailingMetadata().contains(kRetryTrailer)) return result;
    const milliseconds wait(1 + std::random_device()() % longest_wait);
    if (system_clock::now() + 2 * wait >= deadline) return result;
    std::this_thread::sleep_for(wait);
  }
}

void Connection::Record(const v1::Figures& figures) {
  const std::scoped_lock lock(mutex_);
  usage_.queue_seconds += figures.queue_seconds();
  usage_.copy_in_seconds += figures.copy_in_seconds();
  usage_.kernel_seconds += figures.kernel_seconds();
  usage_.copy_out_seconds += figures.copy_out_seconds();
  if (figures.kernel() != "none") usage_.last_kernel = figures.kernel();
}

Usage Connection::usage() const {
  const std::scoped_lock lock(mutex_);
  Usage usage = usage_;
  usage.rpcs = rpcs_;
  return usage;
}

absl::Status Connection::RunAll(int64_t count,
                                const std::function<absl::Status(int64_t)>& task) const {
  // A task may run loops of its own; they are serial, and report no progress.
  static thread_local bool in_task = false;
  if (in_task) {
    for (int64_t i = 0; i < count; ++i) BS_RETURN_IF_ERROR(task(i));
    return absl::OkStatus();
  }
  std::mutex mutex;
  int64_t started = 0;
  int64_t finished = 0;
  std::map<int64_t, absl::Status> failures;
  const auto work = [&] {
    in_task = true;
    const absl::Cleanup leave = [] { in_task = false; };
    std::unique_lock lock(mutex);
    while (started < count && failures.empty()) {
      const int64_t index = started++;
      lock.unlock();
      const absl::Status status = task(index);
      lock.lock();
      if (!status.ok()) failures[index] = status;
      const std::scoped_lock progress_lock(mutex_);
      if (options_.on_progress)
        options_.on_progress(static_cast<double>(++finished) / static_cast<double>(count));
    }
  };
  std::vector<std::future<void>> helpers;
  for (int64_t i = 1; i < Smaller<int64_t>(count, options_.bands_in_flight); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
  return failures.empty() ? absl::OkStatus() : failures.begin()->second;
}

BandGrid Connection::BandsOf(Extent whole, Extent alignment,
                             const std::function<int64_t(Extent)>& bytes_of) const {
  return {whole, LargestBand(whole, alignment, options_.band_bytes, bytes_of)};
}

absl::Status StoreBand(const PerPart<ByteSpan>& parts, const TensorSpec& whole, const Band& band,
                       const TensorBuffers& output) {
  const PerPart<Placement> placements = PlaceBand(whole, band);
  for (const Part part : kParts) {
    if (std::ssize(parts[part]) != placements[part].bytes()) {
      return absl::DataLossError(absl::StrCat("the server sent ", parts[part].size(), " bytes of ",
                                              NameOf(part), ", not ", placements[part].bytes()));
    }
    // Bands that share a global scale all bring it; the first of them stores it.
    const Extent origin = Along(DirectionOf(part), {band.row, band.column});
    const bool per_line = whole.recipe && whole.recipe->global_scale == GlobalScale::kRow;
    if (KindOf(part) == Part::kGlobalScale &&
        (origin.columns != 0 || (origin.rows != 0 && !per_line)))
      continue;
    Scatter(placements[part], parts[part].data(), output[part].data());
  }
  return absl::OkStatus();
}

TensorRef OnlyDirection(const TensorRef& tensor, Direction direction) {
  TensorRef only = tensor;
  only.spec.recipe = OnlyDirection(tensor.spec.recipe.value(), direction);
  if (direction == Direction::kColumnwise) only.row_stride = 0;
  for (const Part part : kParts) {
    if (DirectionOf(part) != direction) only.parts[part] = {};
  }
  return only;
}

}  // namespace blockscale
