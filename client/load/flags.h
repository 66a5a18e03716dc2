// Flags as they were typed, and their values. Every error names its flag.
#pragma once

#include "client/load/histogram.h"
#include "kernels/format/options.h"

namespace blockscale::load {

struct Flags {
  std::map<std::string, std::string> values;  // By name, such as "--dtype".
  OptionTexts recipe;

  bool Has(const std::string& flag) const { return values.contains(flag); }
  std::string Text(const std::string& flag, const std::string& otherwise = "") const;

  // These leave `value` as it is if the flag was not given.
  template <typename Enum>
  absl::Status ReadName(const std::string& flag, Enum& value) const {
    BS_ASSIGN_OR_RETURN(value, Within(flag, ParseName<Enum>(Text(flag, NameOf(value)))));
    return absl::OkStatus();
  }
  template <typename Number>
  absl::Status ReadNumber(const std::string& flag, double least, double most, Number& value) const {
    if (!Has(flag)) return absl::OkStatus();
    BS_ASSIGN_OR_RETURN(const auto list, Numbers(flag, least, most, std::is_integral_v<Number>));
    if (list.size() != 1) return Invalid(flag, " takes one number, not ", Quoted(Text(flag)));
    value = static_cast<Number>(list.front());
    return absl::OkStatus();
  }
  // Takes 250ms, 4s, 1h30m and the like, or a number of seconds.
  absl::Status ReadDuration(const std::string& flag, Seconds least, Seconds& value) const;

  // With commas between. Empty if the flag was not given.
  absl::StatusOr<std::vector<double>> Numbers(const std::string& flag, double least, double most,
                                              bool whole) const;
};

}  // namespace blockscale::load
