// The named bearer tokens that a server accepts.
#pragma once

#include <map>

#include "kernels/format/status.h"

namespace blockscale::server {

class Tokens {
 public:
  // A file of "NAME TOKEN" lines, or a folder of files called NAME with a token on each line. No
  // error repeats a token.
  static absl::StatusOr<Tokens> Read(const std::string& path);

  // Null for any other token.
  const std::string* NameOf(std::string_view token) const;
  bool empty() const { return names_.empty(); }
  bool operator==(const Tokens&) const = default;

 private:
  // `name` is empty if each line has its own.
  absl::Status AddFile(const std::string& path, const std::string& name);

  // By SHA-256, so that the time of a lookup tells nothing of a token.
  std::map<std::string, std::string> names_;
};

}  // namespace blockscale::server
