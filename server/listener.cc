#include "server/listener.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include <optional>

#include "absl/strings/numbers.h"
#include "kernels/format/portable.h"
#include "proto/region_socket.h"

namespace blockscale::server {
namespace {

void SetOption(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Sets the port, if it was 0.
absl::StatusOr<Descriptor> ListenOnTcp(Address& address) {
  std::string host = address.host;
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error =
          getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), &hints, &first)) {
    return Invalid("cannot listen on ", Quoted(address.ToString()), ": ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> found(first, freeaddrinfo);
  Descriptor listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), found->ai_addr, &found->ai_addrlen) != 0) {
    return SystemError("listen on " + Quoted(address.ToString()));
  }
  // An IPv6 address has its port in the same place.
  address.port = ntohs(reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_port);
  return listener;
}

// Either wildcard stands for both families, where the host has both.
absl::StatusOr<Descriptor> ListenOnBothFamilies(Address& address) {
  for (const char* host : {"[::]", "0.0.0.0"}) {
    Address wildcard{host, address.port};
    absl::StatusOr<Descriptor> listener = ListenOnTcp(wildcard);
    if (!listener.ok()) continue;
    address.port = wildcard.port;
    return listener;
  }
  return ListenOnTcp(address);
}

std::optional<ino_t> InodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? std::optional(status.st_ino) : std::nullopt;
}

}  // namespace

int UnixSocketOf(const std::string& peer) {
  int socket = -1;
  return peer.starts_with("fd:") && absl::SimpleAtoi(peer.substr(3), &socket) ? socket : -1;
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const Address& address,
                                                         const Limits& limits) {
  auto listener = std::make_unique<Listener>(address, limits);
  const bool wildcard = address.host == "0.0.0.0" || address.host == "[::]";
  BS_ASSIGN_OR_RETURN(listener->socket_, address.is_unix()
                                             ? ListenOnUnix(address.Path(), SOCK_STREAM)
                                         : wildcard ? ListenOnBothFamilies(listener->address_)
                                                    : ListenOnTcp(listener->address_));
  return listener;
}

void Listener::Start(std::function<void(int, int)> take) {
  thread_ = std::jthread([this, take = std::move(take)](const std::stop_token& stop) {
    while (!stop.stop_requested()) Accept(take);
  });
}

void Listener::Close() {
  if (!socket_.valid()) return;
  thread_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes accept.
  thread_ = {};
  socket_ = Descriptor();
  if (address_.is_unix()) unlink(address_.Path().c_str());
}

void Listener::Accept(const std::function<void(int, int)>& take) {
  Descriptor connection(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  // Out of descriptors, accept fails at once.
  if (!connection.valid()) return std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::unique_lock lock(mutex_);
  const bool may_be_full = std::ssize(connections_) >= limits_.max_connections;
  lock.unlock();
  if (may_be_full && CountConnections() >= limits_.max_connections) return;
  SetOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  // Frees what is waiting to be sent to a host that has vanished, or reads nothing.
  SetOption(connection, IPPROTO_TCP, TCP_USER_TIMEOUT,
            static_cast<int>(1000 * Smaller(limits_.transfer_timeout.count(), 1e6)));
  lock.lock();
  connections_[connection.get()] = InodeOf(connection.get()).value_or(0);
  lock.unlock();
  take(socket_.get(), connection.Release());
}

int64_t Listener::CountConnections() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(connections_,
                [](const auto& entry) { return InodeOf(entry.first) != entry.second; });
  return std::ssize(connections_);
}

}  // namespace blockscale::server
