#include "server/quota.h"

#include <cmath>

namespace blockscale::server {

Quota::Quota(const char* kind, int64_t total, const char* unit, double client_share)
    : name_(absl::StrCat("the ", kind, " of ", total, " ", unit)),
      total_(total),
      most_for_one_(static_cast<int64_t>(std::ceil(static_cast<double>(total) * client_share))) {}

absl::StatusOr<std::shared_ptr<void>> Quota::Take(const std::string& client, int64_t amount) {
  std::unique_lock lock(mutex_);
  if (amount > total_ - used_) {
    return absl::ResourceExhaustedError(
        absl::StrCat(amount, " more would pass ", name_, ", with ", used_, " in use"));
  }
  const int64_t own = HeldBy(client);
  if (amount > most_for_one_ - own) {
    return absl::ResourceExhaustedError(absl::StrCat("one client may hold ", most_for_one_, " of ",
                                                     name_, "; this one has ", own,
                                                     " and asks for ", amount));
  }
  held_[client] += amount;
  used_ += amount;
  lock.unlock();
  return std::shared_ptr<void>(this,
                               [client, amount](Quota* quota) { quota->Return(client, amount); });
}

void Quota::Return(const std::string& client, int64_t amount) {
  const std::scoped_lock lock(mutex_);
  used_ -= amount;
  held_[client] -= amount;
  if (held_[client] == 0) held_.erase(client);
}

int64_t Quota::HeldBy(const std::string& client) const {
  const auto found = held_.find(client);
  return found == held_.end() ? 0 : found->second;
}

int64_t Quota::ShareLeft(const std::string& client) const {
  const std::scoped_lock lock(mutex_);
  return most_for_one_ - HeldBy(client);
}

int64_t Quota::used() const {
  const std::scoped_lock lock(mutex_);
  return used_;
}

}  // namespace blockscale::server
