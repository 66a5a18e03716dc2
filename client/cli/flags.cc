#include "absl/strings/str_split.h"
#include "client/cli/verbs.h"

namespace blockscale::cli {
namespace {

// Takes 32x4x2880, and lists as Python prints them.
absl::StatusOr<Shape> ParseSizes(const std::string& text) {
  const std::string inner =
      absl::StrReplaceAll(text, {{"[", ""}, {"]", ""}, {"(", ""}, {")", ""}, {"×", "x"}});
  const bool tuple = text.find(",)") != std::string::npos;
  std::vector<std::string> sizes = absl::StrSplit(inner, absl::ByAnyChar("xX,"));
  if (tuple || text == "[]" || text == "()") sizes.pop_back();
  Shape shape;
  for (const std::string& size : sizes) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back()))
      return Invalid(Quoted(text), " is not a list of sizes such as 32x4x2880 or 8,0,24");
  }
  return shape;
}

}  // namespace

std::optional<std::string> Flags::Text(const std::string& flag) const {
  const auto found = values.find(flag);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<std::optional<Shape>> Flags::Sizes(const std::string& flag) const {
  const std::optional<std::string> text = Text(flag);
  if (!text) return std::nullopt;
  return Within(flag, ParseSizes(*text));
}

absl::StatusOr<Recipe> RecipeOf(const Flags& flags) {
  BS_ASSIGN_OR_RETURN(const RecipeOptions options, ParseOptions(flags.recipe));
  return Resolve(options);
}

}  // namespace blockscale::cli
