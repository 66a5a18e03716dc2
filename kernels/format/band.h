// Bands: rectangles of a tensor that are quantized tensors of their own, and whose parts are
// pitched copies of the whole tensor's.
#pragma once

#include <functional>

#include "kernels/format/tensor.h"

namespace blockscale {

struct Band {
  int64_t row = 0;
  int64_t column = 0;
  Extent extent;

  bool operator==(const Band&) const = default;
};

// What the corners of a band are multiples of: whole blocks and whole tiles of the scale layout,
// in each direction that the recipe has. Both are powers of two.
Extent BandAlignment(const Recipe& recipe);

absl::Status CheckBand(const Band& band, Extent whole, Extent alignment);

// The largest aligned band, whole rows for preference, of which `bytes_of` is at most `limit`; or
// the smallest if there is none.
Extent LargestBand(Extent whole, Extent alignment, int64_t limit,
                   const std::function<int64_t(Extent)>& bytes_of);

// Numbers the bands that tile a matrix, row-major. An empty matrix is one band.
class BandGrid {
 public:
  BandGrid(Extent whole, Extent band);

  int64_t size() const { return down_ * across_; }
  Band operator[](int64_t index) const;

 private:
  Extent whole_;
  Extent band_;
  int64_t down_ = 1;
  int64_t across_ = 1;
};

// A band's part is `runs` runs of `run_bytes`; in the whole's, run i is at offset + i * pitch.
struct Placement {
  int64_t offset = 0;
  int64_t pitch = 0;
  int64_t run_bytes = 0;
  int64_t runs = 0;

  int64_t bytes() const { return runs * run_bytes; }
};

// `data_pitch` is that of the whole's kData, or 0 if packed. REQUIRES: CheckBand.
PerPart<Placement> PlaceBand(const TensorSpec& whole, const Band& band, int64_t data_pitch = 0);

void Gather(const Placement& placement, const uint8_t* whole, uint8_t* band);
void Scatter(const Placement& placement, const uint8_t* band, uint8_t* whole);

}  // namespace blockscale
