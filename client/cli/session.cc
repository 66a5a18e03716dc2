#include "client/cli/verbs.h"

namespace blockscale::cli {

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const Flags& flags) {
  auto session = std::make_unique<Session>();
  if (flags.server && (flags.server->empty() || flags.server->starts_with("http://") ||
                       flags.server->starts_with("https://"))) {
    return Invalid("--server takes HOST:PORT or unix:PATH, not ", Quoted(*flags.server));
  }
  if (!flags.server) {
    BS_ASSIGN_OR_RETURN(session->child_, ChildServer::Start(flags.device));
  }
  const ClientOptions options{
      .timeout = std::chrono::duration<double>(flags.timeout_seconds),
      .on_progress = std::bind_front(&Progress::Update, &session->progress_)};
  BS_ASSIGN_OR_RETURN(
      session->client_,
      Client::Connect(flags.server ? *flags.server : session->child_->address(), options));
  if (session->child_ != nullptr) session->child_->Unlink();
  return session;
}

absl::StatusOr<Recipe> RecipeOf(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const RecipeOptions options, ParseOptions(flags.recipe));
  return Resolve(options);
}

}  // namespace blockscale::cli
