// Resident tensors: device memory behind handles, within a byte budget, expiring when unused.
#pragma once

#include <mutex>
#include <unordered_map>

#include "kernels/backend.h"
#include "kernels/format/tensor.h"
#include "kernels/pack_cache.h"
#include "server/limits.h"
#include "server/names.h"
#include "server/quota.h"
#include "server/written_ranges.h"

namespace blockscale::server {

// Never changed once it is readable, so a call that holds one needs no lock.
struct Resident {
  TensorSpec spec;
  PerPart<Buffer> parts;
  uint64_t generation = 0;
  std::unique_ptr<TensorPacks> packs;  // In the forms that GEMM kernels want.
  std::shared_ptr<void> charge;        // Returns its bytes to the budget.
};

// A tensor that is still being written.
struct Upload {
  explicit Upload(TensorSpec described) : spec(std::move(described)) {}

  const TensorSpec spec;
  std::mutex mutex;                  // Held while a call writes or seals.
  std::shared_ptr<Resident> tensor;  // Null once sealed.
  PerPart<WrittenRanges> written;
};

inline absl::Status AlreadySealed() {
  return absl::FailedPreconditionError("handle is sealed already");
}

// Thread-safe. Every use of a handle renews it. To any client but its own, it looks released.
class Store {
 public:
  Store(Backend& backend, const Names& names, const Limits& limits)
      : backend_(backend), names_(names), limits_(limits) {}

  // Uninitialised memory, charged to the budget until the last pointer to it is dropped. Packs give
  // way to it. If it is to replace a tensor, `handle` names that, and Find has allowed it.
  absl::StatusOr<std::shared_ptr<Resident>> Allocate(const std::string& client,
                                                     const TensorSpec& spec,
                                                     const std::string& handle = "");

  // These return a new handle.
  absl::StatusOr<std::string> Add(const std::string& client,
                                  std::shared_ptr<const Resident> tensor);
  absl::StatusOr<std::string> Add(const std::string& client, std::shared_ptr<Upload> upload);

  // Makes `tensor` what the handle reads as, sealing it if it was an upload. ABORTED if it was
  // computed from a `basis` that the handle no longer has.
  absl::Status Replace(const std::string& client, const std::string& handle,
                       std::shared_ptr<const Resident> tensor, const Resident* basis = nullptr);

  absl::StatusOr<std::shared_ptr<const Resident>> Find(const std::string& client,
                                                       const std::string& handle);
  absl::StatusOr<std::shared_ptr<Upload>> FindUpload(const std::string& client,
                                                     const std::string& handle);
  absl::Status Release(const std::string& client, const std::string& handle);

  void DropExpired();
  int64_t count() const;
  int64_t used_bytes() const { return bytes_.used(); }

 private:
  using Clock = std::chrono::steady_clock;

  // Holds a tensor or an upload.
  struct Entry {
    std::string client;
    std::shared_ptr<const Resident> tensor;
    std::shared_ptr<Upload> upload;
    Clock::time_point last_use;
    std::shared_ptr<void> place;  // Among the handles.
    // The version before `tensor`, kept briefly for the next update to write over: faulting in
    // fresh pages takes half as long as the kernel.
    std::shared_ptr<const Resident> spare;
    Clock::time_point replaced;
  };

  absl::StatusOr<std::string> Insert(Entry entry);
  // REQUIRES: mutex_ is held.
  absl::StatusOr<Entry*> Use(const std::string& client, const std::string& handle);
  absl::StatusOr<std::shared_ptr<void>> MakeRoom(const std::string& client, int64_t bytes);
  absl::StatusOr<Buffer> AllocatePack(const std::string& client, int64_t bytes);
  std::shared_ptr<const Resident> TakeSpare(const std::string& handle);
  // Of one client, or of all if that is null.
  void DropPacksAndSpares(const std::string* client);

  Backend& backend_;
  const Names& names_;
  const Limits limits_;
  Quota bytes_{"budget", limits_.resident_budget_bytes, "bytes", limits_.client_share};
  Quota handles_{"limit", limits_.max_handles, "resident tensors", limits_.client_share};
  std::atomic<uint64_t> generations_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace blockscale::server
