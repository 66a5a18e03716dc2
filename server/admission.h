// A bounded queue in front of the workers, each of which has a stream of its own.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "kernels/backend.h"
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
  Admission(std::vector<std::unique_ptr<Stream>> streams, const Limits& limits);
  // Finishes the jobs that it has taken.
  ~Admission();

  // Queues a job that needs `bytes` of memory, or refuses it at once. The bytes of an accepted job
  // stay in the budget until Release.
  absl::Status Submit(Job& job, int64_t bytes);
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
  void Serve(Stream& stream);

  const Limits limits_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job*> queue_;
  int64_t running_ = 0;
  int64_t bytes_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace blockscale::server
