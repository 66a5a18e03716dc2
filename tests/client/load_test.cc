// The load generator's percentiles, schedules and counting.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "client/load/stage.h"

namespace blockscale::load {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

bool GoOn(Seconds, const Tally&) { return true; }

Outcome AnswerAfter(milliseconds wait) {
  Outcome outcome{.sent = Clock::now()};
  std::this_thread::sleep_for(wait);
  outcome.answered = Clock::now();
  return outcome;
}

TEST(Histogram, QuantilesAreThoseOfTheSortedValuesRoundedUp) {
  std::mt19937_64 random(1);
  Histogram histogram;
  std::vector<nanoseconds> values(10000);
  for (nanoseconds& value : values) {
    const uint64_t bits = random();
    value = nanoseconds(bits >> (14 + random() % 50));
    histogram.Add(value);
  }
  std::ranges::sort(values);
  for (int rank = 1; rank <= 10000; rank += 9) {
    const Seconds exact = values[rank - 1];
    EXPECT_GE(histogram.Quantile(rank / 1e4), exact) << rank;
    EXPECT_LE(histogram.Quantile(rank / 1e4), exact * 1.008) << rank;
  }
  EXPECT_EQ(histogram.Quantile(1), Seconds(values.back()));
}

TEST(Histogram, OneSlowRequestInAThousandLiesPastP999) {
  Histogram histogram;
  EXPECT_EQ(histogram.Quantile(0.5), Seconds(0));
  for (int i = 0; i < 999; ++i) histogram.Add(nanoseconds(100));
  histogram.Add(nanoseconds(1000100));
  EXPECT_EQ(histogram.Quantile(0.999), Seconds(nanoseconds(100)));
  EXPECT_NEAR(histogram.Mean().count(), 1100e-9, 1e-15);
}

TEST(Schedule, AConstantRateDoesNotDrift) {
  Schedule schedule({.rate = 3, .requests = 300010});
  EXPECT_EQ(schedule.DueBefore(Seconds(10)), 30);
  for (int i = 0; i < 300000; ++i) schedule.Next();
  EXPECT_EQ(schedule.Next().due, Seconds(100000));
  EXPECT_EQ(schedule.DueBefore(Seconds(100001)), 2);
  EXPECT_EQ(schedule.DueBefore(Seconds(200000)), 9);
}

TEST(Schedule, PoissonGapsAreExponentialAndJobsFollowTheirWeights) {
  constexpr int kCount = 100000;
  Schedule schedule({.rate = 50, .arrivals = Arrivals::kPoisson, .weights = {3, 1}});
  double long_gaps = 0;
  double second_jobs = 0;
  for (int i = 0; i < kCount; ++i) {
    const Request request = schedule.Next();
    if (schedule.next_due() - request.due > milliseconds(40)) ++long_gaps;
    if (request.job == 1) ++second_jobs;
  }
  EXPECT_NEAR(kCount / schedule.next_due().count(), 50, 0.5);
  EXPECT_NEAR(long_gaps / kCount, std::exp(-2), 0.005);
  EXPECT_NEAR(second_jobs / kCount, 0.25, 0.005);
}

TEST(Stage, AnOpenLoopCountsTheWaitForAWorkerAsLatency) {
  // Request i is due at i ms, and answered no sooner than 5 (i + 1) ms.
  const StageResult result = RunStage(
      {.rate = 1000, .duration = Seconds(100), .requests = 20},
      [](int, const Request&) { return AnswerAfter(milliseconds(5)); }, GoOn);
  EXPECT_EQ(result.all.good(), 20);
  EXPECT_GE(result.all.latency.Quantile(0.5), milliseconds(41));
  EXPECT_GE(result.all.latency.Quantile(1), milliseconds(81));
  EXPECT_GE(result.late, 17);
  EXPECT_TRUE(result.FellBehind());
}

TEST(Stage, AnOverloadedOpenLoopEndsOnTimeAndAccountsForEveryRequest) {
  const StageResult result = RunStage(
      {.concurrency = 3, .rate = 1e7, .duration = Seconds(0.125)},
      [](int, const Request&) { return AnswerAfter(milliseconds(20)); }, GoOn);
  EXPECT_LE(result.all.requests, 3 * 7);
  EXPECT_EQ(result.all.requests + result.unsent, 1250000);
}

TEST(Stage, AnOpenLoopSendsNothingEarlyAndWakesWhenStopped) {
  std::atomic<int> sent = 0;
  const StageResult result = RunStage(
      {.concurrency = 4, .rate = 0.001, .duration = Seconds(1e5)},
      [&](int, const Request&) {
        ++sent;
        return AnswerAfter({});
      },
      [&](Seconds, const Tally&) { return sent == 0; });
  EXPECT_EQ(result.all.requests, 1);
  EXPECT_EQ(result.unsent, 0);
}

TEST(Stage, ErrorsAndMismatchesAreCountedApartAndStopNothing) {
  std::atomic<int> sent = 0;
  const auto send = [&](int, const Request&) {
    const int kind = sent++ % 5;
    Outcome outcome = AnswerAfter({});
    outcome.input_bytes = 10;
    if (kind < 2) outcome.status = absl::ResourceExhaustedError("busy");
    if (kind >= 2) outcome.verdict = kind == 2 ? absl::DataLossError("wrong") : absl::OkStatus();
    return outcome;
  };
  const Tally tally =
      RunStage({.concurrency = 4, .duration = Seconds(100), .requests = 50}, send, GoOn).all;
  EXPECT_EQ(tally.requests, 50);
  EXPECT_EQ(tally.errors_by_code.at("RESOURCE_EXHAUSTED").count, 20);
  EXPECT_EQ(tally.verified, 30);
  EXPECT_EQ(tally.mismatches.count, 10);
  EXPECT_EQ(tally.good(), 20);
  EXPECT_EQ(tally.input_bytes, 200);
}

}  // namespace
}  // namespace blockscale::load
