// How far a quantized plane is from its input.
#pragma once

#include <cmath>

#include "kernels/format/views.h"

namespace blockscale {

// Sums, so that the figures of bands add up. Elements that are not finite in the input are left
// out. The energies depend on the order of summation in their last bits; the rest is exact.
struct ErrorStats {
  double signal_energy = 0;
  double error_energy = 0;
  double largest_error = 0;
  int64_t saturated = 0;    // Given the largest code, and larger than that code's value.
  int64_t underflowed = 0;  // Not zero, and decodes to zero.
};

BS_INLINE void Accumulate(ErrorStats& total, const ErrorStats& part) {
  total.signal_energy += part.signal_energy;
  total.error_energy += part.error_energy;
  total.largest_error = Larger(total.largest_error, part.largest_error);
  total.saturated += part.saturated;
  total.underflowed += part.underflowed;
}

// Infinite if there is no error.
inline double SqnrDecibels(const ErrorStats& stats) {
  if (stats.error_energy == 0) return HUGE_VAL;
  return 10 * std::log10(stats.signal_energy / stats.error_energy);
}

// Adds the 16 elements from `first` on. With RHT it compares the transformed values.
BS_INLINE void MeasureRun(const Recipe& recipe, const MatrixView& input, const Plane& plane,
                          int64_t line, int64_t first, ErrorStats& stats) {
  // An fp32 scale reproduces its block's maximum only to a few last places.
  constexpr double kScaleSlack = 1 + 0x1p-20;
  const ElementSpec spec = SpecOf(recipe.element);
  const float factor = FactorAt(recipe, plane, line, first);
  float run[kRunLength];
  LoadRun(recipe, input, plane.direction, line, first, run);
  BS_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    if (first + i >= plane.length || !IsFinite(run[i])) continue;
    const float element = Magnitude(Decode(spec, CodeAt(recipe.element, plane, line, first + i)));
    const double value = Magnitude(run[i]);
    const double decoded = element * factor;
    const double gap = decoded > value ? decoded - value : value - decoded;
    const double error = IsNan(element * factor) ? double{FloatOf(kInfinityBits)} : gap;
    Accumulate(stats, {.signal_energy = value * value,
                       .error_energy = error * error,
                       .largest_error = error,
                       .saturated = element == spec.max && value > decoded * kScaleSlack ? 1 : 0,
                       .underflowed = value != 0 && decoded == 0 ? 1 : 0});
  }
}

}  // namespace blockscale
