// What a verb that writes a file says when it is done.
#pragma once

#include "client/cli/verbs.h"

namespace blockscale::cli {

class Report {
 public:
  void Add(const std::string& tensor, int64_t input_bytes, int64_t output_bytes,
           const std::optional<ErrorStats>& stats = {});

  // With --json, one object; otherwise a line of totals, after a table if there are statistics.
  void Print(const char* verb_done, const Flags& flags, const Usage& usage) const;

 private:
  struct Row {
    std::string tensor;
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;
    std::optional<ErrorStats> stats;
  };

  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::vector<Row> rows_;
  Row total_;
};

}  // namespace blockscale::cli
