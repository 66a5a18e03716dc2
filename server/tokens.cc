#include "server/tokens.h"

#include <openssl/sha.h>

#include <filesystem>

#include "absl/strings/str_split.h"
#include "proto/credentials.h"

namespace blockscale::server {
namespace {

std::string DigestOf(std::string_view token) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(),
         reinterpret_cast<uint8_t*>(digest.data()));
  return digest;
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Read(const std::string& path) try {
  Tokens tokens;
  if (!std::filesystem::is_directory(path)) {
    BS_RETURN_IF_ERROR(tokens.AddFile(path, ""));
    return tokens;
  }
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    const std::string name = entry.path().filename();
    // A mounted Secret has hidden folders of its own, and for a moment links to a removed key.
    if (name.starts_with('.') || !entry.exists()) continue;
    BS_RETURN_IF_ERROR(tokens.AddFile(entry.path(), name));
  }
  return tokens;
} catch (const std::filesystem::filesystem_error& error) {
  return Invalid("cannot read ", Quoted(path), ": ", error.code().message());
}

absl::Status Tokens::AddFile(const std::string& path, const std::string& name) {
  constexpr size_t kShortest = 16;
  BS_ASSIGN_OR_RETURN(const std::string text, ReadSecretFile(path));
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = absl::StrCat(Quoted(path), " line ", ++number);
    std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    if (!name.empty()) words.insert(words.begin(), name);
    if (words.size() != 2)
      return Invalid(place, " is not ", name.empty() ? "NAME TOKEN" : "one token");
    BS_RETURN_IF_ERROR(Within(place, CheckToken(words[1])));
    if (words[1].size() < kShortest)
      return Invalid(place, ": a token has at least ", kShortest, " characters");
    if (names_.emplace(DigestOf(words[1]), words[0]).first->second != words[0])
      return Invalid(place, ": another name has the same token");
  }
  return absl::OkStatus();
}

const std::string* Tokens::NameOf(std::string_view token) const {
  const auto found = names_.find(DigestOf(token));
  return found == names_.end() ? nullptr : &found->second;
}

}  // namespace blockscale::server
