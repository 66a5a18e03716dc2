// The child processes that the transport benchmarks talk to.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace blockscale::transport {

// A server whose first line of output begins "listening on ADDRESS ". Its log goes to /dev/null,
// and it dies with this process. Throws if it does not start.
class ServerProcess {
 public:
  // `command` begins with a program in this one's folder. REQUIRES: called on the main thread.
  explicit ServerProcess(std::vector<std::string> command);
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess() { Stop(); }

  const std::string& address() const { return address_; }
  // The most resident memory that it has had.
  int64_t PeakBytes() const;

 private:
  void Stop() const;

  pid_t pid_ = -1;
  std::string address_;
};

}  // namespace blockscale::transport
