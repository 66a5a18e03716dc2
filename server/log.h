// The server's log: one JSON object for each line of standard error.
#pragma once

#include "kernels/self_test.h"
#include "server/call_record.h"

namespace blockscale::server {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };
constexpr auto NamesOf(LogLevel) { return std::array{"info", "warning", "error"}; }

void SetLogLevel(LogLevel level);

void Log(LogLevel level, const char* event, const std::map<std::string, std::string>& fields = {});
void LogCall(const CallRecord& record);

// Logs each kernel that was dropped as an error, and returns the report's status.
absl::Status LogDropped(const SelfTestReport& report);

}  // namespace blockscale::server
