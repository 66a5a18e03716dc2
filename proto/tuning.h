// Settings of a whole process that moves tensors through gRPC. A program calls this first; the
// libraries never do.
#pragma once

#include <malloc.h>

#include "absl/synchronization/mutex.h"

namespace blockscale {

inline void TuneProcess() {
  // gRPC reads into fresh heap blocks, which malloc would hand back and fault in again each band.
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TOP_PAD, 4 << 20);
  // Each arena may keep that much.
  mallopt(M_ARENA_MAX, 4);
  // Debian's Abseil checks every lock against a graph of all locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace blockscale
