#include "client/cpp/servers.h"

#include <grpcpp/impl/client_unary_call.h>
#include <netdb.h>

#include <climits>
#include <random>

#include "absl/strings/str_split.h"
#include "client/cpp/security.h"

namespace blockscale {
namespace {

bool IsUnix(const std::string& address) { return address.starts_with("unix:"); }

bool IsLocal(const std::string& target) {
  return IsUnix(target) || target.starts_with("ipv4:127.") || target.starts_with("ipv6:[::1]");
}

// gRPC's targets for each address of a name, in random order so that clients' homes differ.
absl::StatusOr<std::vector<std::string>> TargetsOf(const std::string& name) {
  if (IsUnix(name)) return std::vector{name};
  const size_t colon = name.rfind(':');
  std::string host = name.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0)
    return absl::UnavailableError(absl::StrCat("cannot look up its name: ", gai_strerror(error)));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list(first, freeaddrinfo);
  std::vector<std::string> targets;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    char digits[NI_MAXHOST] = {};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, digits, sizeof digits, nullptr, 0,
                NI_NUMERICHOST);
    targets.push_back(entry->ai_family == AF_INET6
                          ? absl::StrCat("ipv6:[", digits, "]", name.substr(colon))
                          : absl::StrCat("ipv4:", digits, name.substr(colon)));
  }
  std::ranges::shuffle(targets, std::random_device());
  return targets;
}

std::shared_ptr<grpc::Channel> NewChannel(
    const std::string& target, const std::string& authority,
    const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Tensors go to the address given, whatever proxy the environment names for the web.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A private server's socket is unlinked once connected, so the connection must be kept.
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, INT_MAX);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Retries are ours, and go to other servers.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);  // The time allowed to connect.
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  if (!IsUnix(target)) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

absl::Status AskHealth(const Link& link, std::chrono::system_clock::time_point deadline) {
  // Each of grpc.health.v1's messages has one field: the service's name, and SERVING.
  const std::string service = "blockscale.v1.Blockscale";
  const grpc::Slice question(std::string{'\x0A', static_cast<char>(service.size())} + service);
  grpc::ClientContext context;
  context.set_deadline(deadline);
  grpc::ByteBuffer reply;
  const grpc::Status status =
      link.Call("/grpc.health.v1.Health/Check", context, {&question, 1}, reply);
  if (status.error_code() == grpc::UNIMPLEMENTED || status.error_code() == grpc::NOT_FOUND)
    return absl::UnavailableError("what listens there is not a blockscale server");
  if (!status.ok())
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  grpc::Slice answer;
  if (reply.DumpToSingleSlice(&answer).ok() && std::ranges::equal(answer, std::array{0x08, 0x01}))
    return absl::OkStatus();
  return absl::UnavailableError("it is shutting down");
}

}  // namespace

// What a generated stub does, but with raw bytes.
grpc::Status Link::Call(const char* path, grpc::ClientContext& context,
                        const grpc::ByteBuffer& request, grpc::ByteBuffer& reply) const {
  return grpc::internal::BlockingUnaryCall(
      channel.get(), {path, grpc::internal::RpcMethod::NORMAL_RPC}, &context, request, &reply);
}

absl::StatusOr<std::unique_ptr<Servers>> Servers::Open(const std::string& address,
                                                       const ClientOptions& options) {
  std::vector<std::string> names;
  for (const absl::string_view piece : absl::StrSplit(address, ',')) {
    const std::string name(absl::StripPrefix(absl::StripAsciiWhitespace(piece), "dns:///"));
    int port = 0;
    const size_t colon = name.rfind(':');
    if (IsUnix(name) ||
        (colon != std::string::npos && name.find('/') == std::string::npos &&
         absl::SimpleAtoi(name.substr(colon + 1), &port) && port > 0 && port < 65536)) {
      names.push_back(name);
    } else if (!names.empty() && IsUnix(names.back())) {
      absl::StrAppend(&names.back(), ",", piece);  // A path may hold a comma.
    } else {
      return Invalid("a server's address is HOST:PORT or unix:PATH, not ", Quoted(name));
    }
  }
  auto servers = std::make_unique<Servers>(std::move(names), options);
  BS_ASSIGN_OR_RETURN(servers->credentials_, CredentialsFor(options.security));
  BS_RETURN_IF_ERROR(servers->Resolve());
  return servers;
}

absl::Status Servers::Resolve() {
  std::vector<std::pair<std::string, std::string>> found;
  absl::Status status;
  for (const std::string& name : names_) {
    const auto targets = TargetsOf(name);
    status.Update(targets.status());
    for (const std::string& target : targets.value_or(std::vector<std::string>()))
      found.emplace_back(target, name);
  }
  const ClientSecurity& security = options_.security;
  const bool exposes_token =
      !security.UsesTls() && !(security.token.empty() && security.token_file.empty());
  for (const auto& [target, name] : found) {
    if (exposes_token && !IsLocal(target))
      return Invalid("a token would go to ", Quoted(name), " in plaintext; use TLS");
  }
  const std::scoped_lock lock(mutex_);
  resolved_ = Clock::now();
  if (found.empty()) return status;
  for (const auto& [target, name] : found) {
    if (std::ranges::count(links_, target, &Link::target) == 0) AddLinks(target, name);
  }
  // A server that has left its name may still hold our tensors, so it stays while it works.
  std::erase_if(links_, [&](const auto& link) {
    return link->failed &&
           std::ranges::count(found, link->target, &decltype(found)::value_type::first) == 0;
  });
  return absl::OkStatus();
}

void Servers::AddLinks(const std::string& target, const std::string& name) {
  std::string authority = options_.security.server_name;
  if (authority.empty()) authority = IsUnix(name) ? "localhost" : name;
  for (int i = 0; i <= options_.connections; ++i) {
    links_.push_back(
        std::make_shared<Link>(Link{target, NewChannel(target, authority, credentials_), i == 0,
                                    i > 0 || options_.connections == 0}));
  }
}

absl::Status Servers::CheckHealth(std::chrono::system_clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Link>> links = links_;
  lock.unlock();
  absl::Status status;
  for (const std::shared_ptr<Link>& link : links) {
    if (!link->takes_small) continue;
    const absl::Status health = AskHealth(*link, deadline);
    if (health.ok()) return health;
    status.Update(health);
    lock.lock();
    ++link->in_flight;
    lock.unlock();
    Finished(*link, true, "");
  }
  return status;
}

std::shared_ptr<Link> Servers::Choose(const Route& route) {
  std::unique_lock lock(mutex_);
  const bool any_failed = std::ranges::any_of(links_, &Link::failed);
  if (Clock::now() - resolved_ > std::chrono::seconds(any_failed ? 1 : 10)) {
    resolved_ = Clock::now();
    lock.unlock();
    Resolve().IgnoreError();
    lock.lock();
  }
  // A call to a host that has vanished would wait, so failed links are tried in the background.
  for (const std::shared_ptr<Link>& link : links_)
    link->failed = link->failed && link->channel->GetState(true) != GRPC_CHANNEL_READY;

  std::shared_ptr<Link> chosen;
  if (route.home && route.instance.empty()) {
    if (home_ == nullptr || home_->failed) {
      home_ = *std::ranges::min_element(
          links_, {}, [](const auto& link) { return std::pair(link->failed, !link->takes_large); });
    }
    chosen = home_;
  } else {
    const auto known = std::ranges::find(links_, route.instance, &Link::instance);
    const auto cost = [&](const Link& link) {
      const bool pinned = !route.instance.empty();
      return std::tuple(pinned && !link.instance.empty() && link.instance != route.instance,
                        link.failed,
                        pinned && known != links_.end() && link.target != (*known)->target &&
                            link.instance.empty(),
                        !(route.small ? link.takes_small : link.takes_large), link.in_flight);
    };
    // Ties go to the link after the last one chosen.
    const size_t first = turn_ + 1;
    for (size_t i = first; i < first + links_.size(); ++i) {
      const std::shared_ptr<Link>& link = links_[i % links_.size()];
      if (chosen != nullptr && cost(*link) >= cost(*chosen)) continue;
      chosen = link;
      turn_ = i % links_.size();
    }
  }
  ++chosen->in_flight;
  return chosen;
}

void Servers::Finished(Link& link, bool lost, const std::string& instance) {
  const std::scoped_lock lock(mutex_);
  --link.in_flight;
  const bool restarted = !instance.empty() && !link.instance.empty() && instance != link.instance;
  for (const std::shared_ptr<Link>& other : links_) {
    if ((!lost && !restarted) || other->target != link.target) continue;
    other->failed = lost;
    other->instance.clear();
  }
  if (instance.empty()) return;
  link.instance = instance;
  link.failed = false;
}

bool Servers::MayReach(const std::string& instance) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(links_, [&](const auto& link) {
    return !link->failed && (link->instance.empty() || link->instance == instance);
  });
}

int Servers::working() const {
  const std::scoped_lock lock(mutex_);
  return static_cast<int>(std::ranges::count_if(
      links_, [](const auto& link) { return link->takes_small && !link->failed; }));
}

}  // namespace blockscale
