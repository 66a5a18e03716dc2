// blockscale-server
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "kernels/devices.h"
#include "proto/tuning.h"
#include "server/log.h"
#include "server/server.h"

namespace blockscale::server {
namespace {

struct Flags {
  ServerOptions server;
  std::string device = "auto";
  std::string log_level = "info";
  std::optional<int64_t> resident_budget_bytes;
  double resident_ttl_seconds = Limits{}.resident_ttl.count();
  double drain_seconds = 25;
};

void AddFlags(CLI::App& app, Flags& flags) {
  Limits& limits = flags.server.limits;
  const auto bytes_within = [](CLI::Option* option, int64_t least, int64_t most) {
    option->check(CLI::Range(least, most))
        ->transform(CLI::AsSizeValue(false).description(""))
        ->type_name("BYTES");
  };
  app.set_version_flag("--version", BLOCKSCALE_VERSION);
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", flags.server.listen,
                 "HOST:PORT or unix:PATH for gRPC; port 0 picks one");
  app.add_option("--metrics-listen", flags.server.metrics_listen, "HOST:PORT for /metrics, or off");
  app.add_flag("--insecure", flags.server.insecure,
               "Allow addresses other than loopback, with no TLS or authentication");
  app.add_option("--region-listen", flags.server.region_listen,
                 "The Unix socket for shared memory: auto, off or a path");
  app.add_flag("--gpu-ipc", flags.server.gpu_ipc,
               "Take clients' GPU memory. Any of them can then stall or crash the server");
  app.add_option("--device", flags.device, "auto, cpu, cuda or hip");
  app.add_option("--kernel", flags.server.kernel, "A kernel to prefer, or to turn on");
  app.add_option("--log-level", flags.log_level, "info (logs every call), warning or error");
  app.add_option("--workers", limits.workers, "Calls that run at once")->check(CLI::Range(1, 1024));
  app.add_option("--max-queued-calls", limits.max_queued_calls, "Calls that may wait for a worker")
      ->check(CLI::Range(0, 1 << 20));
  bytes_within(app.add_option("--max-message-bytes", limits.max_message_bytes,
                              "Largest request or reply, such as 64MiB"),
               4 << 20, 1 << 30);
  bytes_within(
      app.add_option("--call-budget-bytes", limits.call_budget_bytes, "Memory for admitted calls"),
      32 << 20, int64_t{1} << 50);
  bytes_within(app.add_option("--resident-budget-bytes", flags.resident_budget_bytes,
                              "Memory for resident tensors; default a quarter of the device's"),
               0, int64_t{1} << 50);
  bytes_within(app.add_option("--region-budget-bytes", limits.region_budget_bytes,
                              "Shared memory of clients that may be mapped"),
               0, int64_t{1} << 46);
  app.add_option("--max-regions", limits.max_regions, "Shared regions of all clients")
      ->check(CLI::Range(0, 1 << 16));
  app.add_option("--resident-ttl-seconds", flags.resident_ttl_seconds,
                 "How long an unused resident tensor lasts")
      ->check(CLI::Range(0.001, 1e9));
  app.add_option("--drain-seconds", flags.drain_seconds, "How long SIGTERM waits for running calls")
      ->check(CLI::Range(0.0, 1e6));
}

absl::Status Serve(Flags flags) {
  // Blocked before any thread starts, so that only the wait below takes them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  // Each connection and region takes a descriptor.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }

  BS_ASSIGN_OR_RETURN(const LogLevel level,
                      Within("--log-level", ParseName<LogLevel>(flags.log_level)));
  SetLogLevel(level);
  const auto log_no_gpu = [](const absl::Status& why) {
    Log(LogLevel::kInfo, "no_gpu", {{"reason", std::string(why.message())}});
  };
  BS_ASSIGN_OR_RETURN(const auto backend, OpenDevice(flags.device, {.on_no_gpu = log_no_gpu}));
  const DeviceInfo& device = backend->info();
  Limits& limits = flags.server.limits;
  limits.resident_budget_bytes = flags.resident_budget_bytes.value_or(device.memory_bytes / 4);
  limits.resident_ttl = std::chrono::duration<double>(flags.resident_ttl_seconds);

  BS_ASSIGN_OR_RETURN(const auto server, Server::Start(*backend, flags.server));
  Log(LogLevel::kInfo, "ready",
      {{"listen", server->address()},
       {"metrics", server->metrics_address()},
       {"device", device.backend},
       {"device_name", device.name}});
  // The one line on standard output. Whoever started the server may wait for it.
  std::cout << "listening on " << server->address() << " metrics on " << server->metrics_address()
            << " device " << device.backend << "\n"
            << std::flush;

  const timespec tick{.tv_sec = 0, .tv_nsec = 500'000'000};
  while (!backend->broken() && sigtimedwait(&stop_signals, nullptr, &tick) < 0) server->Tidy();
  Log(LogLevel::kInfo, "draining");
  server->Drain(std::chrono::duration<double>(flags.drain_seconds));
  if (backend->broken())
    return absl::InternalError("the device has failed; only a new process can recover it");
  return absl::OkStatus();
}

}  // namespace
}  // namespace blockscale::server

int main(int argc, char** argv) try {
  blockscale::TuneProcess();
  CLI::App app("Serves quantize, dequantize and scaled GEMM over gRPC.", "blockscale-server");
  blockscale::server::Flags flags;
  AddFlags(app, flags);
  CLI11_PARSE(app, argc, argv);
  const absl::Status status = Serve(flags);
  if (!status.ok()) std::cerr << "blockscale-server: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "blockscale-server: " << error.what() << "\n";
  return 1;
}
