// What Admission learns from finished calls: how fast the device works, and who misses deadlines.
// Neither class is thread-safe.
#pragma once

#include <chrono>
#include <map>
#include <string>

namespace blockscale::server {

using Seconds = std::chrono::duration<double>;

// Moving averages over jobs. A job's time is its share of the device's.
class Pace {
 public:
  // A job that did not finish shows only that its work takes at least that long.
  void Add(double work, Seconds time, bool finished);
  // Both are 0 until there has been a job.
  Seconds TimeFor(double work) const { return work_ == 0 ? Seconds(0) : work * time_ / work_; }
  Seconds mean_time() const { return time_; }

 private:
  Seconds time_{0};
  double work_ = 0;
};

// Clients that have just missed a deadline, or since then send more than can meet it. That some of
// their calls are refused rests on an estimate, so it keeps them here only for a while.
class LateClients {
 public:
  using Time = std::chrono::steady_clock::time_point;
  static constexpr std::chrono::seconds kShortest{2};
  static constexpr std::chrono::seconds kLongest{30};

  void NoteMiss(const std::string& client, Time now);
  void NoteRefusal(const std::string& client);
  void NoteRun(const std::string& client, Time now);
  bool Has(const std::string& client, Time now) const;

 private:
  struct Lateness {
    Time missed;
    Time until;
    bool refused = false;  // Since `until` was set.
  };

  std::map<std::string, Lateness> clients_;
};

}  // namespace blockscale::server
