// Recipe options to and from text.
#include <charconv>

#include "kernels/format/options.h"

namespace blockscale {
namespace {

template <typename T>
std::string TextOf(T value) {
  if constexpr (std::is_enum_v<T>) {
    return NameOf(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    return value ? "true" : "false";
  } else {
    char digits[32];  // to_chars gives the shortest text that reads back to the same bits.
    return {digits, std::to_chars(std::begin(digits), std::end(digits), value).ptr};
  }
}

}  // namespace

absl::StatusOr<RecipeOptions> ParseOptions(const OptionTexts& texts) {
  RecipeOptions options;
  for (const auto& entry : texts) {
    absl::Status status = Invalid("unknown recipe option ", Quoted(entry.first));
    ForEachOption(options, [&]<typename T>(const char* name, std::optional<T>& field, const char*) {
      if (entry.first != name) return;
      const absl::StatusOr<T> value = ParseValue<T>(entry.second);
      status = Within(name, value.status());
      if (value.ok()) field = *value;
    });
    BS_RETURN_IF_ERROR(status);
  }
  return options;
}

OptionTexts TextsOf(const RecipeOptions& options) {
  OptionTexts texts;
  ForEachOption(options, [&](const char* name, const auto& field, const char*) {
    if (field) texts[name] = TextOf(*field);
  });
  return texts;
}

std::string ToString(const Recipe& recipe) {
  return absl::StrJoin(TextsOf(OptionsOf(recipe)), " ", absl::PairFormatter("="));
}

absl::Status CheckSameRecipe(const Recipe& a, const Recipe& b) {
  if (a == b) return absl::OkStatus();
  OptionTexts first = TextsOf(OptionsOf(a));
  OptionTexts second = TextsOf(OptionsOf(b));
  absl::Status status;
  const RecipeOptions names;
  ForEachOption(names, [&](const char* name, const auto&, const char*) {
    if (first[name] == second[name]) return;
    const auto shown = [](const std::string& text) { return text.empty() ? "unset" : text; };
    status.Update(Invalid(name, " is ", shown(first[name]), ", not ", shown(second[name])));
  });
  return status;
}

}  // namespace blockscale
