// Accepts connections on gRPC's behalf, which lets the server bound their number and know a Unix
// client's user.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "proto/descriptor.h"
#include "server/address.h"
#include "server/limits.h"

namespace blockscale::server {

// The descriptor of a plaintext Unix connection, from what gRPC calls its peer; otherwise -1.
int UnixSocketOf(const std::string& peer);

class Listener {
 public:
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const Address& address,
                                                        const Limits& limits);
  Listener(Address address, const Limits& limits) : address_(std::move(address)), limits_(limits) {}
  ~Listener() { Close(); }

  // `take` is given the listening socket and a connection, which it then owns.
  void Start(std::function<void(int, int)> take);
  // Connections stay as they are.
  void Close();

  // With the port that was picked for 0.
  const Address& address() const { return address_; }
  int64_t CountConnections();

 private:
  void Accept(const std::function<void(int, int)>& take);

  Address address_;
  const Limits limits_;
  Descriptor socket_;
  std::mutex mutex_;
  // Each one's inode by its descriptor, which names another file or none once gRPC has closed it.
  std::map<int, ino_t> connections_;
  std::jthread thread_;
};

}  // namespace blockscale::server
