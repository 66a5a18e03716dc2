#include "proto/region_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>

namespace blockscale {
namespace {

// Calls bind or connect.
int AtName(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
           const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (name.size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    return -1;
  }
  name.copy(address.sun_path, name.size());
  if (name.starts_with('@')) address.sun_path[0] = '\0';
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + name.size());
}

Descriptor NewSocket(int type) { return Descriptor(socket(AF_UNIX, type | SOCK_CLOEXEC, 0)); }

// One byte, with room for one descriptor. The kernel closes any that do not fit.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control,
                 .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

absl::StatusOr<Descriptor> ListenOnUnix(const std::string& name, int type) {
  // A killed server leaves its socket behind.
  if (struct stat file{}; stat(name.c_str(), &file) == 0 && S_ISSOCK(file.st_mode) &&
                          AtName(connect, NewSocket(type | SOCK_NONBLOCK), name) != 0 &&
                          errno == ECONNREFUSED) {
    unlink(name.c_str());
  }
  Descriptor listener = NewSocket(type);
  if (AtName(bind, listener, name) != 0 || listen(listener.get(), SOMAXCONN) != 0)
    return SystemError("listen on " + Quoted(name));
  return listener;
}

std::optional<Descriptor> ReceiveOffer(int socket) {
  Envelope envelope;
  const ssize_t count = recvmsg(socket, &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count < 0) return std::nullopt;
  int received = -1;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&received, CMSG_DATA(header), sizeof received);
  }
  Descriptor memory(received);
  if (count == 0) return std::nullopt;
  return memory;
}

absl::StatusOr<Offered> OfferRegion(const std::string& name, int memory) {
  Offered offered{NewSocket(SOCK_SEQPACKET)};
  const timeval patience{.tv_sec = 10};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(offered.socket.get(), SOL_SOCKET, option, &patience, sizeof patience);
  if (AtName(connect, offered.socket, name) != 0) {
    return SystemError(
        "share memory with a server that is not on this host and in its network "
        "namespace, at " +
        Quoted(name));
  }
  Envelope envelope;
  cmsghdr* const header = CMSG_FIRSTHDR(&envelope.message);
  *header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), &memory, sizeof memory);
  if (memory < 0) envelope.message.msg_controllen = 0;
  char answer[512];
  ssize_t count = sendmsg(offered.socket.get(), &envelope.message, MSG_NOSIGNAL);
  if (count > 0) count = TEMP_FAILURE_RETRY(recv(offered.socket.get(), answer, sizeof answer, 0));
  if (count <= 0) return absl::UnavailableError("the server did not take the shared memory");
  offered.region.assign(answer, count);
  return offered;
}

}  // namespace blockscale
