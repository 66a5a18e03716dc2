#include "tests/stress/fake_device.h"

#include <thread>

namespace blockscale {
namespace {

class FakeStream : public Stream {
 public:
  explicit FakeStream(std::function<absl::Status()> wait) : wait_(std::move(wait)) {}

  absl::Status CopyIn(uint8_t* device, const uint8_t* host, int64_t bytes) override {
    return Copy(device, host, bytes);
  }
  absl::Status CopyOut(uint8_t* host, const uint8_t* device, int64_t bytes) override {
    return Copy(host, device, bytes);
  }
  absl::Status Copy(uint8_t* to, const uint8_t* from, int64_t bytes) override {
    std::copy_n(from, bytes, to);
    return absl::OkStatus();
  }
  absl::Status Zero(uint8_t* device, int64_t bytes) override {
    std::fill_n(device, bytes, 0);
    return absl::OkStatus();
  }
  absl::Status Synchronize() override { return wait_(); }

 private:
  const std::function<absl::Status()> wait_;
};

class FakeDevice : public Backend {
 public:
  FakeDevice(std::unique_ptr<Backend> host, const Faults& faults, std::chrono::milliseconds latency)
      : host_(std::move(host)), faults_(faults), latency_(latency) {
    ForEachOperation([&]<typename Args>(const char*, std::deque<Kernel<Args>>& own) {
      for (const Kernel<Args>& kernel : host_->kernels<Args>())
        own.emplace_back(kernel.name, kernel.run, kernel.accepts);
    });
  }

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return std::make_unique<FakeStream>([this] {
      std::this_thread::sleep_for(latency_);
      if (!faults_.sticky) return absl::OkStatus();
      broken_ = true;
      return absl::InternalError("fake: an illegal memory access was encountered");
    });
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    if (bytes > info_.memory_bytes - used_)
      return absl::ResourceExhaustedError("fake: out of memory");
    BS_ASSIGN_OR_RETURN(const Buffer memory, AllocateHost(bytes));
    used_ += bytes;
    return Buffer(memory.get(), [this, memory, bytes](uint8_t*) { used_ -= bytes; });
  }

  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override {
    if (faults_.allocations && ++allocations_ % 3 == 0) {
      if (allocations_ % 2 == 0) throw std::bad_alloc();
      return absl::ResourceExhaustedError("fake: out of memory");
    }
    BS_ASSIGN_OR_RETURN(Buffer memory, host_->Allocate(bytes));
    std::fill_n(memory.get(), bytes, 0xA5);
    return memory;
  }

  std::map<std::string, int64_t> MemoryByPool() const override { return {{"device", used_}}; }
  bool broken() const override { return broken_; }

 private:
  const DeviceInfo info_{"fake", "A fake device", int64_t{256} << 20};
  const std::unique_ptr<Backend> host_;
  const Faults& faults_;
  const std::chrono::milliseconds latency_;
  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> allocations_ = 0;
  std::atomic<bool> broken_ = false;
};

}  // namespace

std::unique_ptr<Backend> NewFakeDevice(std::unique_ptr<Backend> host, const Faults& faults,
                                       std::chrono::milliseconds latency) {
  return std::make_unique<FakeDevice>(std::move(host), faults, latency);
}

}  // namespace blockscale
