#include "client/load/stage.h"

#include <sys/prctl.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace blockscale::load {
namespace {

// A free worker takes the next request of the schedule and sleeps until it is due. So a backlog is
// only a position in the schedule, and takes no memory.
class Stage {
 public:
  Stage(const StagePlan& plan, const Sender& send) : send_(send), schedule_(plan) {
    result_.plan = plan;
    result_.jobs.resize(plan.weights.size());
  }

  StageResult Run(const Watcher& watch) {
    std::unique_lock lock(mutex_);
    AddWorkers();
    start_ = Clock::now();
    end_ = result_.plan.duration;
    while (
        !finished_.wait_for(lock, std::chrono::milliseconds(100), [&] { return working_ == 0; })) {
      const Tally so_far = result_.all;
      lock.unlock();
      const bool go_on = watch(Elapsed(), so_far);
      lock.lock();
      if (go_on) continue;
      end_ = std::min(end_, Elapsed());
      cut_short_.notify_all();
    }
    if (open()) {
      result_.unsent = schedule_.DueBefore(end_);
      // The last request of an open loop may be answered well before its share of the time is up.
      result_.elapsed = std::max(result_.elapsed, std::min(end_, schedule_.next_due()));
    }
    return result_;
  }

 private:
  bool open() const { return result_.plan.rate > 0; }
  Seconds Elapsed() const { return Clock::now() - start_; }

  bool HasWork() const {
    if (schedule_.remaining() == 0) return false;
    return open() ? schedule_.next_due() < end_ && Elapsed() < end_ + kLate : Elapsed() < end_;
  }

  // An open loop adds them as they are needed: a thousand sleeping threads make each wake-up slow.
  void AddWorkers() {
    constexpr int kSpare = 16;
    const int most = result_.plan.concurrency;
    for (; std::ssize(workers_) < (open() ? std::min(most, sending_ + kSpare) : most); ++working_)
      workers_.emplace_back(&Stage::Work, this, static_cast<int>(workers_.size()));
  }

  void Work(int worker) {
    prctl(PR_SET_TIMERSLACK, 1);  // Or each wait may run 50 us over, which would count as latency.
    std::unique_lock lock(mutex_);
    while (HasWork()) {
      const Request request = schedule_.Next();
      const Clock::time_point due =
          start_ + std::chrono::duration_cast<Clock::duration>(request.due);
      if (open() && cut_short_.wait_until(lock, due, [&] { return request.due >= end_; })) break;
      ++sending_;
      AddWorkers();
      lock.unlock();
      const Outcome outcome = send_(worker, request);
      lock.lock();
      --sending_;
      Record(request.job, outcome, open() ? due : outcome.sent);
    }
    if (--working_ == 0) finished_.notify_one();
  }

  void Record(size_t job, const Outcome& outcome, Clock::time_point intended) {
    result_.all.Add(outcome, intended);
    result_.jobs[job].Add(outcome, intended);
    result_.send_delay.Add(outcome.sent - intended);
    if (outcome.sent - intended > kLate) ++result_.late;
    result_.elapsed = std::max<Seconds>(result_.elapsed, outcome.answered - start_);
  }

  const Sender& send_;
  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable cut_short_;
  std::condition_variable finished_;
  Schedule schedule_;
  StageResult result_;
  Clock::time_point start_;
  Seconds end_{};
  int working_ = 0;
  int sending_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace

Schedule::Schedule(const StagePlan& plan)
    : rate_(plan.rate),
      arrivals_(plan.arrivals),
      random_(plan.seed),
      jobs_(plan.weights.begin(), plan.weights.end()),
      remaining_(plan.requests) {}

Request Schedule::Next() {
  const Request request{next_due_, jobs_(random_), static_cast<uint32_t>(random_())};
  --remaining_;
  mean_gaps_ += arrivals_ == Arrivals::kPoisson ? std::exponential_distribution()(random_) : 1;
  if (rate_ > 0) next_due_ = Seconds(mean_gaps_ / rate_);
  return request;
}

int64_t Schedule::DueBefore(Seconds time) const {
  if (next_due_ >= time) return 0;
  return std::min(remaining_, static_cast<int64_t>(std::ceil(time.count() * rate_ - mean_gaps_)));
}

void Failures::Add(const Failures& more) {
  if (count == 0) first_message = more.first_message;
  count += more.count;
}

void Tally::Add(const Outcome& outcome, Clock::time_point intended) {
  ++requests;
  rpcs += outcome.rpcs;
  retries += outcome.retries;
  if (outcome.verdict) ++verified;
  if (!outcome.status.ok()) {
    errors_by_code[absl::StatusCodeToString(outcome.status.code())].Add(
        {1, std::string(outcome.status.message())});
    error_latency.Add(outcome.answered - intended);
  } else if (outcome.verdict && !outcome.verdict->ok()) {
    mismatches.Add({1, std::string(outcome.verdict->message())});
  } else {
    latency.Add(outcome.answered - intended);
    for (size_t step = 0; step < server.size(); ++step) server[step] += outcome.server[step];
    kernel = outcome.kernel;
    input_bytes += outcome.input_bytes;
    output_bytes += outcome.output_bytes;
  }
}

StageResult RunStage(const StagePlan& plan, const Sender& send, const Watcher& watch) {
  return Stage(plan, send).Run(watch);
}

}  // namespace blockscale::load
