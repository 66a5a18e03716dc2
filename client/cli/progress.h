// One line of progress and time left, on a terminal.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace blockscale::cli {

class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { Clear(); }

  // Work is counted in bytes of input.
  void Expect(int64_t bytes) { total_ += bytes; }
  void Begin(const std::string& tensor, int64_t bytes);
  // `share` of the current tensor is done.
  void Update(double share);
  // For work on several tensors at once, in place of those two. Thread-safe.
  void Advance(const std::string& tensor, int64_t bytes);
  // Off a terminal, such as in a job's log, a line that says that this is done.
  void Log(const std::string& done);
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::string Standing(double share) const;

  std::mutex mutex_;
  const bool on_terminal_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
  bool visible_ = false;
  std::string tensor_;
  int64_t total_ = 0;
  int64_t done_ = 0;
  int64_t current_ = 0;
};

}  // namespace blockscale::cli
