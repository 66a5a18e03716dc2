#include "server/admission.h"

#include <algorithm>

namespace blockscale::server {

Admission::Admission(std::vector<std::unique_ptr<Stream>> streams, const Limits& limits)
    : limits_(limits) {
  for (std::unique_ptr<Stream>& stream : streams) {
    workers_.emplace_back([this, own = std::move(stream)] { Serve(*own); });
  }
}

Admission::~Admission() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

absl::Status Admission::Submit(Job& job, int64_t bytes) {
  if (bytes > limits_.call_budget_bytes) {
    return absl::OutOfRangeError(absl::StrCat("the call needs ", bytes,
                                              " bytes, and the budget for all calls is ",
                                              limits_.call_budget_bytes, "; cut it into bands"));
  }
  std::unique_lock lock(mutex_);
  if (running_ + std::ssize(queue_) >= std::ssize(workers_) + limits_.max_queued_calls) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue of ", limits_.max_queued_calls, " calls is full; retry later"));
  }
  if (bytes > limits_.call_budget_bytes - bytes_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the call needs ", bytes, " bytes, and ", bytes_, " of the budget of ",
                     limits_.call_budget_bytes, " are in use; retry later"));
  }
  queue_.push_back(&job);
  bytes_ += bytes;
  lock.unlock();
  changed_.notify_one();
  return absl::OkStatus();
}

void Admission::Release(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  bytes_ -= bytes;
}

bool Admission::Withdraw(Job& job) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(queue_, &job);
  if (found == queue_.end()) return false;
  queue_.erase(found);
  return true;
}

Admission::Counts Admission::counts() const {
  const std::scoped_lock lock(mutex_);
  return {running_, std::ssize(queue_), bytes_};
}

void Admission::Serve(Stream& stream) {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Job* const job = queue_.front();
    queue_.pop_front();
    ++running_;
    lock.unlock();
    job->Work(stream);
    lock.lock();
    --running_;
    lock.unlock();
    job->Done();
  }
}

}  // namespace blockscale::server
