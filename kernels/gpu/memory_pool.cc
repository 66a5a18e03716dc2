#include "kernels/gpu/memory_pool.h"

#include <bit>

namespace blockscale::gpu {
namespace {

// Eight sizes in each power of two, so that similar requests share buffers and waste little.
int64_t SizeClassOf(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  return RoundUp(bytes, Larger<int64_t>(power / 8, 512));
}

}  // namespace

MemoryPool::MemoryPool(Allocator allocate, Deallocator deallocate, int64_t most_idle_bytes)
    : allocate_(std::move(allocate)),
      deallocate_(std::move(deallocate)),
      most_idle_bytes_(most_idle_bytes) {}

absl::StatusOr<Buffer> MemoryPool::Take(int64_t bytes) {
  int64_t size = Larger<int64_t>(bytes, 1);
  if (size <= most_idle_bytes_) size = SizeClassOf(size);
  void* memory = TakeIdle(size);
  if (memory == nullptr) {
    absl::StatusOr<void*> fresh = allocate_(size);
    if (absl::IsResourceExhausted(fresh.status())) {
      Trim();
      fresh = allocate_(size);
    }
    BS_ASSIGN_OR_RETURN(memory, fresh);
    held_bytes_ += size;
  }
  return Buffer(static_cast<uint8_t*>(memory), [this, size](uint8_t* used) { Return(used, size); });
}

void* MemoryPool::TakeIdle(int64_t size) {
  const std::scoped_lock lock(mutex_);
  const auto node = idle_.extract(size);
  if (node.empty()) return nullptr;
  idle_bytes_ -= size;
  return node.mapped();
}

void MemoryPool::Return(void* memory, int64_t size) {
  if (size > most_idle_bytes_) {
    deallocate_(memory);
    held_bytes_ -= size;
    return;
  }
  std::unique_lock lock(mutex_);
  // A full pool holds the sizes of some earlier workload, so it starts over.
  while (idle_bytes_ + size > most_idle_bytes_) {
    lock.unlock();
    Trim();
    lock.lock();
  }
  idle_.emplace(size, memory);
  idle_bytes_ += size;
}

void MemoryPool::Trim() {
  std::unique_lock lock(mutex_);
  const std::multimap<int64_t, void*> idle = std::exchange(idle_, {});
  idle_bytes_ = 0;
  lock.unlock();
  for (const auto& [size, memory] : idle) {
    deallocate_(memory);
    held_bytes_ -= size;
  }
}

}  // namespace blockscale::gpu
