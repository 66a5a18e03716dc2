#include "client/load/flags.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"

namespace blockscale::load {

std::string Flags::Text(const std::string& flag, const std::string& otherwise) const {
  return Has(flag) ? values.at(flag) : otherwise;
}

absl::Status Flags::ReadDuration(const std::string& flag, Seconds least, Seconds& value) const {
  if (!Has(flag)) return absl::OkStatus();
  const std::string text = absl::StrReplaceAll(Text(flag), {{" ", ""}});
  absl::Duration parsed;
  if (!absl::ParseDuration(text, &parsed) && !absl::ParseDuration(text + "s", &parsed)) {
    return Invalid(flag, ": ", Quoted(Text(flag)), " is not a time such as 250ms, 4s or 20m");
  }
  value = Seconds(absl::ToDoubleSeconds(parsed));
  if (value >= least && value <= std::chrono::hours(1000)) return absl::OkStatus();
  return Invalid(flag, ": ", Quoted(Text(flag)), " is not from ",
                 absl::FormatDuration(absl::Seconds(least.count())), " to 1000h");
}

absl::StatusOr<std::vector<double>> Flags::Numbers(const std::string& flag, double least,
                                                   double most, bool whole) const {
  std::vector<double> numbers;
  if (!Has(flag)) return numbers;
  const std::vector<std::string> texts = absl::StrSplit(values.at(flag), ',');
  for (const std::string& text : texts) {
    double& number = numbers.emplace_back();
    const bool in_range = absl::SimpleAtod(text, &number) && number >= least && number <= most;
    if (in_range && (!whole || number == std::floor(number))) continue;
    return Invalid(absl::StrFormat("%s: %s is not a %s from %.15g to %.15g", flag, Quoted(text),
                                   whole ? "whole number" : "number", least, most));
  }
  return numbers;
}

}  // namespace blockscale::load
