// The calls that have begun and not ended, so that draining can wait for them and stalled ones can
// be cancelled.
#pragma once

#include <grpcpp/server_context.h>

#include <sys/socket.h>

#include <condition_variable>
#include <list>
#include <mutex>

namespace blockscale::server {

// Thread-safe.
class OpenCalls {
 public:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    grpc::CallbackServerContext& context;
    Clock::time_point waiting_since;  // For its client to send or read; the maximum if it is not.
    int unix_socket;                  // Or -1.
  };
  using Handle = std::list<Entry>::iterator;

  Handle Add(grpc::CallbackServerContext& context, int unix_socket) {
    const std::scoped_lock lock(mutex_);
    return entries_.insert(entries_.end(), {context, Clock::now(), unix_socket});
  }

  void SetWaiting(Handle call, bool waiting) {
    const std::scoped_lock lock(mutex_);
    call->waiting_since = waiting ? Clock::now() : Clock::time_point::max();
  }

  void Remove(Handle call) {
    const std::scoped_lock lock(mutex_);
    entries_.erase(call);
    if (entries_.empty()) emptied_.notify_all();
  }

  void CancelStalled(std::chrono::duration<double> patience) {
    const std::scoped_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    for (Entry& entry : entries_) {
      if (entry.waiting_since > now || now - entry.waiting_since < patience) continue;
      entry.context.TryCancel();
      // gRPC cannot abandon a write that the socket does not take. TCP has a timeout for that.
      if (entry.unix_socket >= 0 && now - entry.waiting_since > patience + std::chrono::seconds(2))
        shutdown(entry.unix_socket, SHUT_RDWR);
    }
  }

  // Returns whether there are none.
  bool AwaitNone(std::chrono::system_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    return emptied_.wait_until(lock, deadline, [this] { return entries_.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::list<Entry> entries_;
};

}  // namespace blockscale::server
