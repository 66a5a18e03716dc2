#include "server/authenticator.h"

#include <grpcpp/security/tls_credentials_options.h>
#include <sys/socket.h>

#include "absl/strings/match.h"
#include "proto/credentials.h"
#include "server/listener.h"
#include "server/log.h"

namespace blockscale::server {
namespace {

absl::StatusOr<std::string> ByCertificate(const grpc::CallbackServerContext& context) {
  const auto peer = context.auth_context();
  // A certificate may have an empty subject, as SPIFFE's do.
  for (const char* property : {GRPC_X509_SUBJECT_PROPERTY_NAME, GRPC_X509_SAN_PROPERTY_NAME}) {
    for (const grpc::string_ref& value : peer->FindPropertyValues(property)) {
      if (!value.empty()) return "certificate:" + std::string(value.data(), value.size());
    }
  }
  return absl::UnauthenticatedError("the client's certificate names nobody");
}

absl::StatusOr<std::string> ByUser(const std::string& peer) {
  const int socket = UnixSocketOf(peer);
  if (socket < 0) return "";
  ucred user{};
  socklen_t size = sizeof user;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &user, &size) != 0)
    return absl::CancelledError("the connection has closed");
  return absl::StrCat("uid:", user.uid);
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const Security& security) {
  if (security.certificate.empty() != security.key.empty())
    return Invalid("--tls-cert and --tls-key go together");
  if (security.certificate.empty()) {
    if (!security.client_ca.empty())
      return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
    return grpc::InsecureServerCredentials();
  }
  BS_RETURN_IF_ERROR(CheckTlsFiles(security.certificate, security.key, security.client_ca));
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      security.key, security.certificate, security.client_ca, 1));
  options.watch_identity_key_cert_pairs();
  if (!security.client_ca.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

absl::Status Authenticator::ReadTokens() {
  if (security_.tokens.empty()) return absl::OkStatus();
  BS_ASSIGN_OR_RETURN(tokens_, Tokens::Read(security_.tokens));
  return tokens_.empty() ? Invalid(Quoted(security_.tokens), " has no token") : absl::OkStatus();
}

void Authenticator::RefreshTokens() {
  if (security_.tokens.empty()) return;
  const absl::StatusOr<Tokens> read = Tokens::Read(security_.tokens);
  times_read_ = read == std::exchange(last_read_, read) ? Smaller(times_read_ + 1, 3) : 1;
  if (times_read_ != 2) return;
  if (!read.ok())
    return Log(LogLevel::kError, "tokens_kept", {{"reason", std::string(read.status().message())}});
  const std::scoped_lock lock(mutex_);
  if (std::exchange(tokens_, *read) != *read) Log(LogLevel::kInfo, "tokens_changed");
}

absl::StatusOr<std::string> Authenticator::ByToken(
    const grpc::CallbackServerContext& context) const {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) {
    return absl::UnauthenticatedError(
        "the server needs a token, as the metadata \"authorization: Bearer TOKEN\"");
  }
  const absl::string_view header(found->second.data(), found->second.size());
  constexpr absl::string_view kScheme = "Bearer ";
  if (absl::StartsWithIgnoreCase(header, kScheme)) {
    const absl::string_view token = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
    const std::scoped_lock lock(mutex_);
    if (const std::string* name = tokens_.NameOf({token.data(), token.size()}))
      return "token:" + *name;
  }
  return absl::UnauthenticatedError("the server does not accept this token");
}

absl::StatusOr<std::string> Authenticator::Identify(const grpc::CallbackServerContext& context,
                                                    const std::string& peer) const {
  if (!security_.tokens.empty()) return ByToken(context);
  return security_.client_ca.empty() ? ByUser(peer) : ByCertificate(context);
}

}  // namespace blockscale::server
