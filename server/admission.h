// A bounded queue in front of the workers, each of which has a stream of its own, and a lane by
// which small calls pass it.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "kernels/backend.h"
#include "kernels/format/storage.h"
#include "server/limits.h"

namespace blockscale::server {

class Job {
 public:
  virtual ~Job() = default;
  virtual void Work(Stream& stream) = 0;
  // After Work. The queue does not touch the job again.
  virtual void Done() = 0;
};

class Admission {
 public:
  static absl::StatusOr<std::unique_ptr<Admission>> Start(Backend& backend, const Limits& limits);
  Admission(Backend& backend, const Limits& limits) : backend_(backend), limits_(limits) {}
  // Finishes the jobs that it has taken.
  ~Admission();

  // Queues a job that needs `bytes` of memory, or refuses it at once. The bytes of an accepted job
  // stay in the budget until Release. `work` is as in Operation. On the CPU a short job may be done
  // before this returns: it takes about as long as waking a worker would.
  absl::Status Submit(Job& job, int64_t bytes, int64_t work);
  void Release(int64_t bytes);
  // Returns whether the job was still queued. If so, it will not run.
  bool Withdraw(Job& job);

  struct Counts {
    int64_t running = 0;
    int64_t queued = 0;
    int64_t bytes = 0;
  };
  Counts counts() const;

 private:
  enum class Lane : uint8_t { kLarge, kSmall };
  struct Queue {
    std::list<Job*> jobs;
    std::condition_variable changed;
    int64_t running = 0;
  };

  absl::Status AddWorker(Queue& queue);
  void Serve(Queue& queue, Stream& stream);

  Backend& backend_;
  const Limits limits_;
  mutable std::mutex mutex_;
  EnumArray<Lane, Queue, 2> queues_;
  int64_t bytes_ = 0;
  bool band_on_caller_ = false;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace blockscale::server
