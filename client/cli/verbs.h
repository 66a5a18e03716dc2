// The verbs of the blockscale command, and what the command line gives them.
#pragma once

#include "client/cli/child_server.h"
#include "client/cli/progress.h"
#include "client/cpp/client.h"

namespace blockscale::cli {

// As typed. Each verb reads the flags that it declares.
struct Flags {
  std::optional<std::string> server;
  std::string device = "auto";
  double timeout_seconds = ClientOptions{}.timeout.count();
  bool json = false;

  std::vector<std::string> inputs;
  std::string output;
  bool force = false;

  OptionTexts recipe;
  std::vector<std::string> tensors;
  std::optional<std::string> amax;
  bool stats = false;
  std::string shape;
  std::optional<std::string> dtype;
  std::optional<std::string> direction;
  std::optional<std::string> scale_layout;
  std::optional<std::string> a;
  std::optional<std::string> b;
};

// A client of the server that the flags name, or of a private one.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Flags& flags);

  const Client& client() const { return client_.value(); }
  Progress& progress() { return progress_; }

 private:
  Progress progress_;
  std::unique_ptr<ChildServer> child_;
  std::optional<Client> client_;
};

// The flag's value, if it was given.
template <typename Enum>
absl::StatusOr<std::optional<Enum>> ParseFlag(const char* flag,
                                              const std::optional<std::string>& text) {
  if (!text) return std::nullopt;
  return Within(flag, ParseName<Enum>(*text));
}

absl::StatusOr<Recipe> RecipeOf(const Flags& flags);

absl::Status Info(const Flags& flags);
absl::Status Describe(const Flags& flags);
absl::Status Quantize(const Flags& flags);
absl::Status Dequantize(const Flags& flags);
absl::Status Gemm(const Flags& flags);
// With one input, only changes the scale layout.
absl::Status Join(const Flags& flags);

}  // namespace blockscale::cli
