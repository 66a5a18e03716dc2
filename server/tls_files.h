// The server's certificate, key and clients' authorities, as they change on disk.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <array>
#include <atomic>

#include "proto/descriptor.h"
#include "server/server.h"
#include "server/settling.h"

namespace blockscale::server {

// gRPC would take up broken or mismatched files, and fail every handshake. So it watches copies in
// memory, which change only to a set that has been checked.
class TlsFiles {
 public:
  explicit TlsFiles(const Security& security)
      : paths_{security.certificate, security.key, security.client_ca} {}

  // Plaintext without a certificate. Call it once, and keep this while they are in use.
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> Open();
  // From one thread at a time.
  void Refresh();

  // These two are thread-safe. Whether the files on disk are not the ones in force.
  bool faulty() const { return faulty_; }
  // Of the certificate in force, as Unix time; 0 without one.
  int64_t expiry() const { return expiry_; }

 private:
  enum : uint8_t { kCertificate, kKey, kAuthorities, kFiles };
  using Texts = std::array<std::string, kFiles>;

  absl::StatusOr<Texts> Read() const;
  absl::Status Adopt(const absl::StatusOr<Texts>& texts);
  std::string PathOfCopy(int file) const;

  const Texts paths_;
  std::array<Descriptor, kFiles> copies_;
  Settling<absl::StatusOr<Texts>> on_disk_;
  Texts in_force_;
  std::atomic<bool> faulty_ = false;
  std::atomic<int64_t> expiry_ = 0;
};

}  // namespace blockscale::server
