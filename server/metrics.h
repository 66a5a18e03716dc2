// The Prometheus metrics. Every label has a small, fixed set of values.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "kernels/backend.h"
#include "server/call_record.h"
#include "server/limits.h"

namespace blockscale::server {

// The state that is read at each scrape.
struct Load {
  int64_t running_calls = 0;
  int64_t queued_calls = 0;
  std::map<std::string, int64_t> memory_by_pool;
  int64_t regions = 0;
  int64_t handles = 0;
  int64_t connections = 0;
  std::map<std::string, bool> faulty_by_credential;
  int64_t certificate_expiry = 0;  // As Unix time; 0 without TLS.
};

class Metrics {
 public:
  Metrics(const DeviceInfo& device, const Limits& limits, std::function<Load()> read_load);
  ~Metrics();

  // Serves /metrics at HOST:PORT until destruction, and returns the port.
  absl::StatusOr<int> Expose(const std::string& address);

  void Count(const CallRecord& record);
  int64_t calls() const { return calls_; }

 private:
  class Families;
  class Endpoint;
  std::shared_ptr<Families> families_;
  std::unique_ptr<Endpoint> endpoint_;
  std::atomic<int64_t> calls_ = 0;
};

}  // namespace blockscale::server
