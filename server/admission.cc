#include "server/admission.h"

#include <algorithm>

namespace blockscale::server {

absl::StatusOr<std::unique_ptr<Admission>> Admission::Start(Backend& backend,
                                                            const Limits& limits) {
  auto admission = std::make_unique<Admission>(backend, limits);
  for (int i = 0; i < limits.workers; ++i)
    BS_RETURN_IF_ERROR(admission->AddWorker(admission->queues_[Lane::kLarge]));
  if (!backend.info().shares_host_memory)
    BS_RETURN_IF_ERROR(admission->AddWorker(admission->queues_[Lane::kSmall]));
  return admission;
}

absl::Status Admission::AddWorker(Queue& queue) {
  BS_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, backend_.NewStream());
  workers_.emplace_back([this, &queue, own = std::move(stream)] { Serve(queue, *own); });
  return absl::OkStatus();
}

Admission::~Admission() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  for (Queue& queue : queues_.values) queue.changed.notify_all();
}

absl::Status Admission::Submit(Job& job, int64_t bytes, int64_t work) {
  if (bytes > limits_.call_budget_bytes) {
    return absl::OutOfRangeError(absl::StrCat("the call needs ", bytes,
                                              " bytes, and the budget for all calls is ",
                                              limits_.call_budget_bytes, "; cut it into bands"));
  }
  const bool small = work <= limits_.small_call_bytes;
  Queue& queue = queues_[small ? Lane::kSmall : Lane::kLarge];
  std::unique_lock lock(mutex_);
  if (queue.running + std::ssize(queue.jobs) >= limits_.workers + limits_.max_queued_calls) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue of ", limits_.max_queued_calls, " calls is full; retry later"));
  }
  if (bytes > limits_.call_budget_bytes - bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the call needs ", bytes, " bytes, and ", bytes_, " of the budget of ",
                     limits_.call_budget_bytes, " are in use; retry later"));
  }
  bytes_ += bytes;
  // A band may borrow one gRPC thread, in whose cache it lies; the others serve small calls.
  constexpr int64_t kBandsPerSmallCall = 32;
  const bool band = !small && work <= kBandsPerSmallCall * limits_.small_call_bytes &&
                    !band_on_caller_ && queue.jobs.empty() && queue.running < limits_.workers;
  if (!backend_.info().shares_host_memory || !(small || band)) {
    queue.jobs.push_back(&job);
    lock.unlock();
    queue.changed.notify_one();
    return absl::OkStatus();
  }
  if (band) {
    band_on_caller_ = true;
    ++queue.running;
  }
  lock.unlock();
  job.Work(*backend_.NewStream().value());  // A host stream holds nothing.
  if (band) {
    lock.lock();
    band_on_caller_ = false;
    --queue.running;
    if (!queue.jobs.empty()) queue.changed.notify_one();
    lock.unlock();
  }
  job.Done();
  return absl::OkStatus();
}

void Admission::Release(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  bytes_ -= bytes;
}

bool Admission::Withdraw(Job& job) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(queues_.values,
                             [&](Queue& queue) { return queue.jobs.remove(&job) != 0; });
}

Admission::Counts Admission::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts{.bytes = bytes_};
  for (const Queue& queue : queues_.values) {
    counts.running += queue.running;
    counts.queued += std::ssize(queue.jobs);
  }
  return counts;
}

void Admission::Serve(Queue& queue, Stream& stream) {
  for (;;) {
    std::unique_lock lock(mutex_);
    queue.changed.wait(
        lock, [&] { return queue.jobs.empty() ? stopping_ : queue.running < limits_.workers; });
    if (queue.jobs.empty()) return;
    Job* const job = queue.jobs.front();
    queue.jobs.pop_front();
    ++queue.running;
    lock.unlock();
    job->Work(stream);
    lock.lock();
    --queue.running;
    lock.unlock();
    job->Done();
  }
}

}  // namespace blockscale::server
