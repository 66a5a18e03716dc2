#include "client/load/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace blockscale::load {
namespace {

constexpr int kMantissaBits = 7;

// As in a float with subnormals, the exponent and the leading bits.
size_t BucketOf(uint64_t nanoseconds) {
  const size_t shift = std::bit_width(nanoseconds >> (kMantissaBits + 1));
  return (shift << kMantissaBits) + (nanoseconds >> shift);
}

std::chrono::nanoseconds LongestIn(size_t bucket) {
  const size_t shift = std::max<size_t>(bucket >> kMantissaBits, 1) - 1;
  return std::chrono::nanoseconds(((bucket - (shift << kMantissaBits) + 1) << shift) - 1);
}

}  // namespace

void Histogram::Add(std::chrono::nanoseconds duration) {
  duration = std::max(duration, {});
  const size_t bucket = BucketOf(duration.count());
  if (bucket >= buckets_.size()) buckets_.resize(bucket + 1);
  ++buckets_[bucket];
  ++count_;
  sum_ += duration;
  longest_ = std::max(longest_, duration);
}

Seconds Histogram::Quantile(double share) const {
  // 0.9 * 10 may round to just over 9, which must not make the rank 10.
  const double rank = std::max(std::ceil(share * static_cast<double>(count_) - 1e-6), 1.0);
  int64_t seen = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    seen += buckets_[bucket];
    if (static_cast<double>(seen) >= rank) return std::min(LongestIn(bucket), longest_);
  }
  return longest_;
}

}  // namespace blockscale::load
