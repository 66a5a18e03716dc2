// The loop of the kernels that take any plane, one run of 16 to a thread.
#pragma once

#include "kernels/gpu/launch.cuh"

namespace blockscale::gpu {

inline int64_t BlocksForRuns(Stream& stream, int64_t lines, int64_t length) {
  return StridingBlocks(stream, lines * CeilDiv(length, kRunLength));
}

// Calls visit(line, first). Neighbouring threads take neighbouring columns of the logical matrix.
template <typename Visitor>
BS_DEVICE void ForEachRun(Direction direction, int64_t lines, int64_t length,
                          const Visitor& visit) {
  const int64_t runs = CeilDiv(length, kRunLength);
  const bool rowwise = direction == Direction::kRowwise;
  const int64_t width = rowwise ? runs : lines;
  for (int64_t index = ThreadInGrid(); index < lines * runs; index += ThreadsInGrid()) {
    const int64_t down = index / width;
    const int64_t across = index - down * width;
    visit(rowwise ? down : across, (rowwise ? across : down) * kRunLength);
  }
}

}  // namespace blockscale::gpu
