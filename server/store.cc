#include "server/store.h"

namespace blockscale::server {
namespace {

// What an entry costs besides its tensor.
constexpr int64_t kEntryBytes = 4096;

}  // namespace

absl::StatusOr<std::shared_ptr<void>> Store::MakeRoom(const std::string& client, int64_t bytes) {
  absl::StatusOr<std::shared_ptr<void>> charge = bytes_.Take(client, bytes);
  if (charge.ok() || bytes > limits_.resident_budget_bytes) return charge;
  DropExpired();
  DropPacksAndSpares(&client);
  // A client that is past its own share gains nothing from others' packs.
  if (bytes <= bytes_.ShareLeft(client) && bytes > limits_.resident_budget_bytes - used_bytes())
    DropPacksAndSpares(nullptr);
  return bytes_.Take(client, bytes);
}

absl::StatusOr<Buffer> Store::AllocatePack(const std::string& client, int64_t bytes) {
  BS_ASSIGN_OR_RETURN(const std::shared_ptr<void> charge, bytes_.Take(client, bytes + kEntryBytes));
  BS_ASSIGN_OR_RETURN(const Buffer memory, backend_.Allocate(bytes));
  return Buffer(std::make_shared<std::pair<Buffer, std::shared_ptr<void>>>(memory, charge),
                memory.get());
}

void Store::DropPacksAndSpares(const std::string* client) {
  std::vector<std::shared_ptr<const Resident>> tensors;
  std::unique_lock lock(mutex_);
  for (auto& [handle, entry] : entries_) {
    if (client != nullptr && entry.client != *client) continue;
    if (entry.spare != nullptr) tensors.push_back(std::move(entry.spare));
    if (entry.tensor != nullptr) tensors.push_back(entry.tensor);
  }
  lock.unlock();
  for (const auto& tensor : tensors) tensor->packs->Clear();
}

std::shared_ptr<const Resident> Store::TakeSpare(const std::string& handle) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(handle);
  return found == entries_.end() ? nullptr : std::move(found->second.spare);
}

absl::StatusOr<std::shared_ptr<Resident>> Store::Allocate(const std::string& client,
                                                          const TensorSpec& spec,
                                                          const std::string& handle) {
  auto tensor = std::make_shared<Resident>();
  tensor->spec = spec;
  tensor->generation = ++generations_;
  tensor->packs =
      std::make_unique<TensorPacks>(std::bind_front(&Store::AllocatePack, this, client));
  // Nobody can come by a spare any more, so if no call has it now, none will.
  if (const auto spare = TakeSpare(handle); spare.use_count() == 1) {
    tensor->parts = spare->parts;
    tensor->charge = spare->charge;
    return tensor;
  }
  BS_ASSIGN_OR_RETURN(tensor->charge, Within("a resident " + ToString(spec),
                                             MakeRoom(client, spec.TotalBytes() + kEntryBytes)));
  const PerPart<int64_t> sizes = spec.PartBytes();
  for (const Part part : kParts) {
    BS_ASSIGN_OR_RETURN(tensor->parts[part], backend_.Allocate(sizes[part]));
  }
  return tensor;
}

absl::StatusOr<std::string> Store::Insert(Entry entry) {
  std::string handle = names_.New();
  entry.last_use = Clock::now();
  BS_ASSIGN_OR_RETURN(entry.place, handles_.Take(entry.client, 1));
  const std::scoped_lock lock(mutex_);
  entries_.emplace(handle, std::move(entry));
  return handle;
}

absl::StatusOr<std::string> Store::Add(const std::string& client,
                                       std::shared_ptr<const Resident> tensor) {
  return Insert({.client = client, .tensor = std::move(tensor)});
}
absl::StatusOr<std::string> Store::Add(const std::string& client, std::shared_ptr<Upload> upload) {
  return Insert({.client = client, .upload = std::move(upload)});
}

// A handle is a secret, so no error repeats it.
absl::StatusOr<Store::Entry*> Store::Use(const std::string& client, const std::string& handle) {
  BS_RETURN_IF_ERROR(names_.Check("handle", handle));
  const auto found = entries_.find(handle);
  const Clock::time_point now = Clock::now();
  if (found == entries_.end() || found->second.client != client ||
      now - found->second.last_use > limits_.resident_ttl) {
    return absl::NotFoundError(
        absl::StrCat("handle is another client's, was released, or expired after ",
                     limits_.resident_ttl.count(), " s without use"));
  }
  found->second.last_use = now;
  return &found->second;
}

// Here and below, old contents are declared before the lock so that they are freed after it.
absl::Status Store::Replace(const std::string& client, const std::string& handle,
                            std::shared_ptr<const Resident> tensor, const Resident* basis) {
  Entry old;
  const std::scoped_lock lock(mutex_);
  BS_ASSIGN_OR_RETURN(Entry* const entry, Use(client, handle));
  if (basis != nullptr && entry->tensor.get() != basis)
    return absl::AbortedError("another call replaced the tensor after this one read it");
  old = std::exchange(*entry, {client, std::move(tensor), nullptr, entry->last_use, entry->place});
  constexpr int64_t kWorthKeeping = int64_t{16} << 20;
  if (old.tensor != nullptr && old.tensor->spec.TotalBytes() >= kWorthKeeping) {
    entry->spare = std::move(old.tensor);
    entry->replaced = entry->last_use;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Resident>> Store::Find(const std::string& client,
                                                            const std::string& handle) {
  const std::scoped_lock lock(mutex_);
  BS_ASSIGN_OR_RETURN(const Entry* const entry, Use(client, handle));
  if (entry->tensor == nullptr) return absl::FailedPreconditionError("handle is not sealed yet");
  return entry->tensor;
}

absl::StatusOr<std::shared_ptr<Upload>> Store::FindUpload(const std::string& client,
                                                          const std::string& handle) {
  const std::scoped_lock lock(mutex_);
  BS_ASSIGN_OR_RETURN(const Entry* const entry, Use(client, handle));
  if (entry->upload == nullptr) return AlreadySealed();
  return entry->upload;
}

absl::Status Store::Release(const std::string& client, const std::string& handle) {
  Entry old;
  const std::scoped_lock lock(mutex_);
  BS_ASSIGN_OR_RETURN(Entry* const entry, Use(client, handle));
  old = std::move(*entry);
  entries_.erase(handle);
  return absl::OkStatus();
}

int64_t Store::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

void Store::DropExpired() {
  std::vector<Entry> old;
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (now - entry->second.last_use > limits_.resident_ttl) {
      old.push_back(std::move(entry->second));
      entry = entries_.erase(entry);
    } else {
      if (entry->second.spare != nullptr && now - entry->second.replaced > std::chrono::seconds(2))
        old.push_back({.spare = std::move(entry->second.spare)});
      ++entry;
    }
  }
}

}  // namespace blockscale::server
