// Something of which clients hold parts until they give them back: bytes, handles or regions.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "kernels/format/status.h"

namespace blockscale::server {

// Thread-safe. It outlives what it has handed out.
class Quota {
 public:
  // One client may hold `client_share` of the total. Errors say "the KIND of TOTAL UNIT".
  Quota(const char* kind, int64_t total, const char* unit, double client_share);

  // The amount comes back when the last copy of the pointer is dropped.
  absl::StatusOr<std::shared_ptr<void>> Take(const std::string& client, int64_t amount);

  int64_t used() const;
  // What the client could still take if no other held any.
  int64_t ShareLeft(const std::string& client) const;

 private:
  void Return(const std::string& client, int64_t amount);
  // REQUIRES: mutex_ is held.
  int64_t HeldBy(const std::string& client) const;

  const std::string name_;
  const int64_t total_;
  const int64_t most_for_one_;
  mutable std::mutex mutex_;
  int64_t used_ = 0;
  std::map<std::string, int64_t> held_;
};

}  // namespace blockscale::server
