#include "server/tls_files.h"

#include <fcntl.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <sys/mman.h>

#include "proto/credentials.h"
#include "server/log.h"

namespace blockscale::server {

absl::StatusOr<TlsFiles::Texts> TlsFiles::Read() const {
  Texts texts;
  for (int file = 0; file < kFiles; ++file) {
    if (paths_[file].empty()) continue;
    BS_ASSIGN_OR_RETURN(texts[file], ReadSecretFile(paths_[file]));
  }
  return texts;
}

absl::Status TlsFiles::Adopt(const absl::StatusOr<Texts>& texts) {
  BS_RETURN_IF_ERROR(texts.status());
  BS_ASSIGN_OR_RETURN(const int64_t expiry,
                      CheckTlsFiles(paths_[kCertificate], paths_[kKey], paths_[kAuthorities]));
  if (Read() != texts) return absl::AbortedError("the TLS files changed while they were read");
  std::array<Descriptor, kFiles> fresh;
  for (int file = 0; file < kFiles; ++file) {
    const std::string& text = (*texts)[file];
    fresh[file] = Descriptor(memfd_create("tls", MFD_CLOEXEC));
    if (write(fresh[file].get(), text.data(), text.size()) != std::ssize(text))
      return SystemError("copy " + Quoted(paths_[file]));
  }
  for (int file = 0; file < kFiles; ++file) {
    if (!copies_[file].valid()) {
      copies_[file] = std::move(fresh[file]);
    } else if (dup3(fresh[file].get(), copies_[file].get(), O_CLOEXEC) < 0) {
      return SystemError("copy " + Quoted(paths_[file]));
    }
  }
  in_force_ = *texts;
  expiry_ = expiry;
  return absl::OkStatus();
}

std::string TlsFiles::PathOfCopy(int file) const {
  return paths_[file].empty() ? "" : absl::StrCat("/proc/self/fd/", copies_[file].get());
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> TlsFiles::Open() {
  if (paths_[kCertificate].empty() != paths_[kKey].empty())
    return Invalid("--tls-cert and --tls-key go together");
  const bool mutual = !paths_[kAuthorities].empty();
  if (paths_[kCertificate].empty()) {
    if (mutual) return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
    return grpc::InsecureServerCredentials();
  }
  BS_RETURN_IF_ERROR(Adopt(Read()));
  BS_RETURN_IF_ERROR(ReadSecretFile(PathOfCopy(kCertificate)).status());  // It needs /proc.
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      PathOfCopy(kKey), PathOfCopy(kCertificate), PathOfCopy(kAuthorities), 1));
  options.watch_identity_key_cert_pairs();
  if (mutual) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

void TlsFiles::Refresh() {
  const absl::StatusOr<Texts> texts = Read();
  const bool is_new = on_disk_.IsNew(texts);
  if (texts.ok() && *texts == in_force_) {
    faulty_ = false;
  } else if (is_new) {
    const absl::Status status = Adopt(texts);
    faulty_ = !status.ok();
    if (status.ok()) return Log(LogLevel::kInfo, "tls_changed");
    Log(LogLevel::kError, "tls_kept", {{"reason", std::string(status.message())}});
  }
}

}  // namespace blockscale::server
