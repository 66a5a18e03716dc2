#include "client/cpp/connection.h"

#include <random>
#include <semaphore>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/ask_first.h"
#include "client/cpp/security.h"

namespace blockscale {
namespace {

using std::chrono::milliseconds;
using std::chrono::steady_clock;
using std::chrono::system_clock;

// How long a call keeps trying while no server answers, as during a restart.
constexpr std::chrono::seconds kOutage(3);
// For this long after a server was busy, requests of over this size ask before they are sent.
// The server judges only those by the queue before it reads them.
constexpr std::chrono::seconds kWary(1);
constexpr size_t kUnaskedBytes = 128 << 10;

system_clock::time_point DeadlineAfter(std::chrono::duration<double> timeout) {
  return system_clock::now() + std::chrono::duration_cast<std::chrono::microseconds>(timeout);
}

std::string TrailerOf(const grpc::ClientContext& context, const char* name) {
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto found = trailers.find(name);
  return found == trailers.end() ? "" : std::string(found->second.data(), found->second.size());
}

// gRPC's own codes for a server that stopped or died. We never cancel.
bool MeansLost(grpc::StatusCode code) {
  return code == grpc::UNAVAILABLE || code == grpc::CANCELLED || code == grpc::INTERNAL ||
         code == grpc::UNKNOWN;
}

}  // namespace

struct Connection::Shared {
  Shared(std::string given, ClientOptions chosen)
      : address(std::move(given)), options(std::move(chosen)) {}

  const std::string address;
  const ClientOptions options;
  TokenSource token{options.security};
  std::unique_ptr<Servers> servers;
  std::atomic<steady_clock::time_point> ask_until;
  SharedRegions regions;
  std::mutex specs_mutex;
  std::map<std::string, TensorSpec> specs;
  std::mutex progress_mutex;
  std::counting_semaphore<> async_places{256};
};

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const ClientOptions& options) {
  if (options.band_bytes < 1 || options.bands_in_flight < 1 || options.connections < 0)
    return Invalid("band_bytes and bands_in_flight must be at least 1, and connections at least 0");
  auto connection = std::make_shared<Connection>(std::make_shared<Shared>(address, options));
  BS_RETURN_IF_ERROR(connection->shared_->token.Open());
  auto servers = Servers::Open(address, options);
  if (!servers.ok() && !absl::IsUnavailable(servers.status())) return servers.status();
  const absl::Status status =
      servers.ok() ? (*servers)->CheckHealth(DeadlineAfter(options.timeout)) : servers.status();
  if (!status.ok()) return connection->NoAnswer(status);
  connection->shared_->servers = *std::move(servers);
  return connection;
}

const ClientOptions& Connection::options() const { return shared_->options; }
SharedRegions& Connection::regions() const { return shared_->regions; }

absl::Status Connection::NoAnswer(const absl::Status& status) const {
  return Within(absl::StrCat("no answer from a server at ", Quoted(shared_->address)), status);
}

absl::Status Connection::Call(const char* method, const grpc::ByteBuffer& request,
                              const Route& route, const Reader& read) {
  Servers& servers = *shared_->servers;
  const std::string path = MethodPath(method);
  const system_clock::time_point deadline = DeadlineAfter(options().timeout);
  std::optional<system_clock::time_point> lost_since;
  std::set<std::string> lost_after_outage;
  for (int longest_wait = 2;; ++retries_) {
    const std::shared_ptr<Link> link = servers.Choose(route);
    grpc::ClientContext context;
    context.set_deadline(deadline);
    context.AddMetadata(kBytesHeader, absl::StrCat(request.Length()));
    const std::string token = shared_->token.Get();
    if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
    grpc::ByteBuffer reply;
    const bool ask =
        request.Length() > kUnaskedBytes && steady_clock::now() < shared_->ask_until.load();
    const grpc::Status status = ask ? CallAskingFirst(link->channel, path, context, request, reply)
                                    : link->Call(path.c_str(), context, request, reply);
    if (status.ok()) {
      ++rpcs_;
      const absl::StatusOr<const v1::Figures*> figures = read(reply);
      servers.Finished(*link, false, figures.ok() ? (*figures)->instance() : "");
      if (figures.ok()) Record(**figures);
      return figures.status();
    }
    const std::string instance = TrailerOf(context, kInstanceTrailer);
    const bool lost = instance.empty() && MeansLost(status.error_code());
    servers.Finished(*link, lost, instance);
    absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
    if (absl::IsDeadlineExceeded(result)) result = NoAnswer(result);
    if (lost) {
      result = NoAnswer(absl::UnavailableError(result.message()));
      // It may have run, and it may have read its own output.
      if (!route.instance.empty()) return result;
      if (!lost_since) lost_since = system_clock::now();
      // A proxy with nothing behind it is connected, and would be tried for ever.
      if (system_clock::now() > *lost_since + kOutage &&
          (servers.working() == 0 || !lost_after_outage.insert(link->target).second)) {
        return result;
      }
    } else {
      ++rpcs_;
      const bool misrouted =
          !route.instance.empty() && !instance.empty() && instance != route.instance;
      if (misrouted && servers.MayReach(route.instance)) continue;
      if (absl::IsUnauthenticated(result) && shared_->token.Get(true) != token) continue;
      int hint = 0;
      if (!absl::SimpleAtoi(TrailerOf(context, kRetryTrailer), &hint)) return result;
      shared_->ask_until = steady_clock::now() + kWary;
      if (!options().retry_when_busy) return result;
      // Another server may have room sooner.
      if (servers.working() == 1) longest_wait = Larger(longest_wait, Smaller(hint, 1000));
    }
    longest_wait = Smaller(2 * longest_wait, lost ? 200 : 1000);
    const milliseconds wait(1 + std::random_device()() % longest_wait);
    if (system_clock::now() + 2 * wait >= deadline) return result;
    std::this_thread::sleep_for(wait);
  }
}

absl::Status Connection::SurvivingRestarts(const std::function<absl::Status()>& work) {
  constexpr int kAttempts = 4;
  for (int attempt = 1;; ++attempt, ++retries_) {
    absl::Status status = work();
    const bool lost = absl::IsUnavailable(status) || absl::IsFailedPrecondition(status) ||
                      absl::IsNotFound(status);
    if (!lost || attempt == kAttempts ||
        !shared_->servers->CheckHealth(DeadlineAfter(options().timeout)).ok()) {
      return status;
    }
  }
}

std::future<absl::Status> Connection::RunAsync(std::function<absl::Status()> work) const {
  shared_->async_places.acquire();
  absl::Cleanup leave = [shared = shared_] { shared->async_places.release(); };
  return std::async(std::launch::async,
                    [work = std::move(work), leave = std::move(leave)]() mutable {
                      const auto at_return = std::move(leave);
                      return work();
                    });
}

int64_t Connection::BandBytesFor(const std::vector<ByteSpan>& buffers) const {
  // A GPU copies one band in while it copies another out.
  constexpr int64_t kCopiedBandBytes = int64_t{16} << 20;
  int64_t limit = kMaxElements;
  bool any_shared = false;
  int64_t unshared = 0;
  for (const ByteSpan buffer : buffers) {
    const auto region = regions().Find(buffer);
    if (region == nullptr) {
      unshared += std::ssize(buffer);
      continue;
    }
    any_shared = true;
    const bool aligned = reinterpret_cast<uintptr_t>(buffer.data()) % kSliceAlignment == 0;
    if (!region->in_gpu && !(region->kernels_reach && aligned)) limit = kCopiedBandBytes;
  }
  // A global scale or a bias may still come in the message.
  return any_shared && unshared <= band_bytes() ? Larger(limit, band_bytes()) : band_bytes();
}

absl::StatusOr<TensorSpec> Connection::SpecOf(
    const std::string& handle, const std::function<absl::StatusOr<TensorSpec>()>& ask) const {
  constexpr size_t kMostSpecs = 1 << 14;
  std::map<std::string, TensorSpec>& specs = shared_->specs;
  std::unique_lock lock(shared_->specs_mutex);
  if (const auto found = specs.find(handle); found != specs.end()) return found->second;
  lock.unlock();
  BS_ASSIGN_OR_RETURN(const TensorSpec spec, ask());
  lock.lock();
  if (specs.size() == kMostSpecs) specs.clear();
  return specs[handle] = spec;
}

bool Connection::InGpu(ByteSpan bytes) const {
  const auto region = regions().Find(bytes);
  return region != nullptr && region->in_gpu;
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
  usage.retries = retries_;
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
      if (!options().on_progress) continue;
      const std::scoped_lock progress_lock(shared_->progress_mutex);
      options().on_progress(static_cast<double>(++finished) / static_cast<double>(count));
    }
  };
  std::vector<std::future<void>> helpers;
  constexpr int kMostServers = 16;
  const int servers = count > 1 ? std::clamp(shared_->servers->working(), 1, kMostServers) : 1;
  for (int64_t i = 1; i < Smaller(count, int64_t{servers} * options().bands_in_flight); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
  return failures.empty() ? absl::OkStatus() : failures.begin()->second;
}

std::vector<ByteSpan> BuffersOf(const TensorRef& input, const TensorBuffers& output) {
  std::vector<ByteSpan> buffers;
  for (const Part part : kParts) {
    if (!input.parts[part].empty()) buffers.push_back(input.parts[part]);
    if (!output[part].empty()) buffers.emplace_back(output[part]);
  }
  return buffers;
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
