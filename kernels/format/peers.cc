#include "kernels/format/peers.h"

#include <algorithm>

#include "kernels/format/storage.h"

namespace blockscale {
namespace {

constexpr const char* kTe = "Transformer Engine";
constexpr const char* kCublasLt = "cuBLASLt";
constexpr const char* kDeepGemm = "DeepGEMM";
constexpr const char* kRocm = "ROCm";
constexpr const char* kLibraries[] = {kTe, kCublasLt, kDeepGemm, kRocm};

struct Rule {
  std::string_view library;
  Format format;
  Extent multiple;  // Of M and K.
  std::vector<Element> elements;
  const char* needs;
};

const Rule* FindRule(std::string_view library, Format format) {
  using enum Element;
  static const Rule kRules[] = {
      {kTe, Format::kMxfp8, {32, 32}, {kE4M3, kE5M2}, "Blackwell"},
      {kTe, Format::kNvfp4, {16, 16}, {kE2M1}, "Blackwell"},
      {kTe, Format::kFp8Block, {8, 16}, {kE4M3, kE5M2}, "Hopper, or Blackwell and pow2 scales"},
      {kCublasLt, Format::kMxfp8, {1, 16}, {kE4M3, kE5M2}, "Blackwell and swizzled scales"},
      {kCublasLt, Format::kNvfp4, {1, 32}, {kE2M1}, "Blackwell and swizzled scales"},
      {kCublasLt, Format::kFp8Block, {4, 16}, {kE4M3, kE5M2}, "Hopper and hopper scales"},
      {kDeepGemm, Format::kMxfp8, {1, 16}, {kE4M3}, "Blackwell and deepgemm-packed scales"},
      {kDeepGemm, Format::kMxfp4, {1, 128}, {kE2M1}, "Blackwell and deepgemm-packed scales"},
      {kDeepGemm, Format::kFp8Block, {1, 16}, {kE4M3}, "Hopper, or Blackwell and pow2 scales"},
      {kRocm, Format::kMxfp8, {32, 128}, {kE4M3, kE5M2}, "gfx950"},
      {kRocm, Format::kMxfp4, {32, 32}, {kE2M1}, "gfx950 and aiter scales"},
      {kRocm,
       Format::kFp8Block,
       {8, 16},
       {kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz},
       "gfx950, or gfx942 and FNUZ elements"},
  };
  const Rule* const found = std::ranges::find_if(
      kRules, [&](const Rule& rule) { return rule.library == library && rule.format == format; });
  return found == std::end(kRules) ? nullptr : found;
}

PeerVerdict Ask(const char* library, const Recipe& recipe, Extent extent) {
  const Rule* const rule = FindRule(library, recipe.format);
  if (rule == nullptr) return {library, false, absl::StrCat("it has no ", NameOf(recipe.format))};
  if (std::ranges::count(rule->elements, recipe.element) == 0) {
    return {library, false,
            absl::StrCat("its ", NameOf(recipe.format), " has no ", NameOf(recipe.element))};
  }
  // The columnwise output is an operand of its own, with M and K swapped.
  std::vector<std::string> broken;
  for (const Direction direction : kDirections) {
    if (!Has(recipe, direction)) continue;
    const Extent multiple = Along(direction, rule->multiple);
    const char* const why = direction == Direction::kRowwise ? "" : " for the columnwise output";
    if (extent.rows % multiple.rows != 0)
      broken.push_back(
          absl::StrCat("M = ", extent.rows, " is not a multiple of ", multiple.rows, why));
    if (extent.columns % multiple.columns != 0)
      broken.push_back(
          absl::StrCat("K = ", extent.columns, " is not a multiple of ", multiple.columns, why));
    if (!broken.empty()) return {library, false, absl::StrJoin(broken, "; ")};
  }
  return {library, true, absl::StrCat("needs ", rule->needs)};
}

std::string TableCell(const Rule* rule) {
  if (rule == nullptr) return "none";
  const std::string rows =
      rule->multiple.rows == 1 ? "" : absl::StrCat("M % ", rule->multiple.rows, ", ");
  return absl::StrCat(rows, "K % ", rule->multiple.columns, "; ", rule->needs);
}

}  // namespace

std::vector<PeerVerdict> AskPeers(const Recipe& recipe, Extent extent) {
  std::vector<PeerVerdict> verdicts;
  for (const char* library : kLibraries) verdicts.push_back(Ask(library, recipe, extent));
  return verdicts;
}

std::string SupportTable() {
  std::string table = absl::StrCat("| Format | blockscale | ", absl::StrJoin(kLibraries, " | "),
                                   " |\n|---|---|---|---|---|---|\n");
  for (const Format format : kFormats) {
    absl::StrAppend(&table, "| ", NameOf(format), " | any shape |");
    for (const char* library : kLibraries)
      absl::StrAppend(&table, " ", TableCell(FindRule(library, format)), " |");
    table += "\n";
  }
  return table;
}

}  // namespace blockscale
