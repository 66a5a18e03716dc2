// Reuses device or pinned memory, whose allocation is slow and stalls the whole device.
#pragma once

#include <mutex>

#include "kernels/backend.h"

namespace blockscale::gpu {

class MemoryPool {
 public:
  using Allocator = std::function<absl::StatusOr<void*>(int64_t)>;
  using Deallocator = std::function<void(void*)>;

  // Keeps at most `most_idle_bytes` that nobody uses. With 0, sizes are not rounded either.
  MemoryPool(Allocator allocate, Deallocator deallocate, int64_t most_idle_bytes);
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { Trim(); }

  // The buffer must not outlive the pool.
  absl::StatusOr<Buffer> Take(int64_t bytes);

  // In use and idle together.
  int64_t held_bytes() const { return held_bytes_; }

 private:
  void* TakeIdle(int64_t size);
  void Return(void* memory, int64_t size);
  void Trim();

  const Allocator allocate_;
  const Deallocator deallocate_;
  const int64_t most_idle_bytes_;
  std::atomic<int64_t> held_bytes_ = 0;
  std::mutex mutex_;
  std::multimap<int64_t, void*> idle_;
  int64_t idle_bytes_ = 0;
};

}  // namespace blockscale::gpu
