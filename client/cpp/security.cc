#include "client/cpp/security.h"

#include <grpcpp/security/tls_credentials_options.h>

#include "absl/strings/ascii.h"
#include "proto/credentials.h"

namespace blockscale {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
    const ClientSecurity& security) {
  if (!security.UsesTls()) return grpc::InsecureChannelCredentials();
  if (security.certificate_file.empty() != security.key_file.empty())
    return Invalid("a client's certificate and key go together");
  // gRPC does not read OpenSSL's variable for the system's authorities.
  const char* const system = std::getenv("SSL_CERT_FILE");
  const std::string ca_file =
      security.ca_file.empty() && system != nullptr ? system : security.ca_file;
  BS_RETURN_IF_ERROR(CheckTlsFiles(security.certificate_file, security.key_file, ca_file).status());
  namespace tls = grpc::experimental;
  tls::TlsChannelCredentialsOptions options;
  if (!ca_file.empty() || !security.key_file.empty()) {
    options.set_certificate_provider(std::make_shared<tls::FileWatcherCertificateProvider>(
        security.key_file, security.certificate_file, ca_file, 1));
  }
  if (!ca_file.empty()) options.watch_root_certs();
  if (!security.key_file.empty()) options.watch_identity_key_cert_pairs();
  return tls::TlsCredentials(options);
}

absl::Status TokenSource::Open() {
  if (path_.empty()) {
    absl::StripAsciiWhitespace(&token_);
    return token_.empty() ? absl::OkStatus() : CheckToken(token_);
  }
  return token_.empty() ? Read() : Invalid("give a token or a token file, not both");
}

absl::Status TokenSource::Read() {
  read_ = std::chrono::steady_clock::now();
  BS_ASSIGN_OR_RETURN(std::string token, ReadSecretFile(path_));
  absl::StripAsciiWhitespace(&token);
  BS_RETURN_IF_ERROR(Within(Quoted(path_), CheckToken(token)));
  token_ = std::move(token);
  return absl::OkStatus();
}

std::string TokenSource::Get(bool fresh) {
  const std::scoped_lock lock(mutex_);
  // A file that is being rewritten leaves the old token in place.
  if (!path_.empty() &&
      (fresh || std::chrono::steady_clock::now() - read_ > std::chrono::seconds(1)))
    Read().IgnoreError();
  return token_;
}

}  // namespace blockscale
