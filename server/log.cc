#include "server/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

namespace blockscale::server {
namespace {

using Json = nlohmann::ordered_json;

spdlog::logger& Logger() {
  static spdlog::logger logger = [] {
    spdlog::logger made("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v)",
                     spdlog::pattern_time_type::utc);
    return made;
  }();
  return logger;
}

spdlog::level::level_enum LevelOf(LogLevel level) {
  return std::array{spdlog::level::info, spdlog::level::warn,
                    spdlog::level::err}[static_cast<int>(level)];
}

void Write(LogLevel level, const Json& fields) {
  // The pattern has opened the object already.
  const std::string text = fields.dump(-1, ' ', false, Json::error_handler_t::replace);
  Logger().log(LevelOf(level), spdlog::string_view_t(text.data() + 1, text.size() - 1));
}

}  // namespace

void SetLogLevel(LogLevel level) { Logger().set_level(LevelOf(level)); }

void Log(LogLevel level, const char* event, const std::map<std::string, std::string>& fields) {
  Json line{{"event", event}};
  for (const auto& [name, value] : fields) line[name] = value;
  Write(level, line);
}

void LogCall(const CallRecord& record) {
  const LogLevel level = absl::IsInternal(record.status) ? LogLevel::kError : LogLevel::kInfo;
  if (!Logger().should_log(LevelOf(level))) return;
  Json line{{"event", "call"},
            {"method", record.method},
            {"code", absl::StatusCodeToString(record.status.code())},
            {"format", record.format},
            {"tensor", record.subject},
            {"peer", record.peer},
            {"client", record.client},
            {"kernel", record.kernel},
            {"request_bytes", record.request_bytes},
            {"reply_bytes", record.reply_bytes},
            {"seconds", record.seconds}};
  for (const Stage stage : kStages) {
    if (const auto seconds = record.stage_seconds[stage])
      line[absl::StrCat(NameOf(stage), "_seconds")] = *seconds;
  }
  if (!record.status.ok()) line["error"] = std::string(record.status.message());
  Write(level, line);
}

absl::Status LogDropped(const SelfTestReport& report) {
  for (const std::string& kernel : report.dropped)
    Log(LogLevel::kError, "kernel_dropped", {{"reason", kernel}});
  return report.status;
}

}  // namespace blockscale::server
