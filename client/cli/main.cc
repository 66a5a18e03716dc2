// blockscale
#include <CLI/CLI.hpp>
#include <iostream>

#include "client/cli/verbs.h"

namespace blockscale::cli {
namespace {

using Verb = absl::Status (*)(const Flags&);

template <typename T>
std::string Choices() {
  if constexpr (std::is_enum_v<T>) {
    return absl::StrJoin(NamesOf(T{}), "|");
  } else {
    return std::is_same_v<T, float> ? "X" : "N";
  }
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", BLOCKSCALE_VERSION);
    app_.require_subcommand(0, 1);
    AddServerOptions(app_);

    AddVerb("info", "Show the server, its device and its limits", Info);

    CLI::App& describe =
        AddVerb("describe", "Show what quantizing a shape would give, and which libraries take it",
                Describe);
    describe.add_option("--shape", flags_.shape, "Such as 32x4x2880")->required();
    AddChoice<DType>(describe, "--dtype", flags_.dtype, "Of the input (default bf16)");
    AddRecipeOptions(describe);

    CLI::App& quantize =
        AddFileVerb("quantize", "Quantize the tensors of a file", Quantize, {"IN"});
    quantize
        .add_option("--tensors", flags_.tensors,
                    "Quantize only these; may be repeated (default: all floats of rank 2 or more)")
        ->type_name("GLOB")
        ->allow_extra_args(false);
    AddText(quantize, "--amax", flags_.amax,
            "The maximum behind NVFP4's global scale (default: each tensor's own)")
        ->type_name("X");
    quantize.add_flag(
        "--stats", flags_.stats,
        "Report each tensor's SQNR, largest error, and saturated and underflowed counts");
    AddRecipeOptions(quantize);

    CLI::App& dequantize =
        AddFileVerb("dequantize", "Restore the quantized tensors of a file", Dequantize, {"IN"});
    AddChoice<DType>(dequantize, "--dtype", flags_.dtype, "Default: each tensor's source dtype");
    AddChoice<Direction>(dequantize, "--direction", flags_.direction,
                         "Which data to read (default rowwise)");

    CLI::App& gemm =
        AddFileVerb("gemm", "Write output = A times the transpose of B", Gemm, {"A", "B"});
    AddText(gemm, "--a", flags_.a, "The tensor of A, if it has several")->type_name("NAME");
    AddText(gemm, "--b", flags_.b, "The tensor of B, if it has several")->type_name("NAME");
    AddChoice<DType>(gemm, "--dtype", flags_.dtype, "Default bf16");

    CLI::App& relayout =
        AddFileVerb("relayout", "Move a file's scales to another layout", Join, {"IN"});
    AddChoice<ScaleLayout>(relayout, "--scale-layout", flags_.scale_layout, "")->required();

    CLI::App& join = AddFileVerb("join", "Join files of row shards along dimension 0", Join, {});
    join.add_option("IN", flags_.inputs, "Safetensors files, in order")->required();
    AddChoice<ScaleLayout>(join, "--scale-layout", flags_.scale_layout,
                           "Default: that of the first file");
  }

  int Run(int argc, char** argv) {
    CLI11_PARSE(app_, argc, argv);
    if (verb_ == nullptr) {
      std::cerr << app_.help();
      return 2;
    }
    const absl::Status status =
        flags_.server && device_given_
            ? Invalid("--device is for the private server, and does not fit --server")
            : verb_(flags_);
    if (!status.ok()) std::cerr << "blockscale: " << status.message() << "\n";
    return status.ok() ? 0 : 1;
  }

 private:
  // Before the verb or after it.
  void AddServerOptions(CLI::App& app) {
    AddText(app, "--server", flags_.server,
            "HOST:PORT or unix:PATH (default: start a private server)")
        ->type_name("ADDR");
    app.add_option("--device", flags_.device, "Of the private server (default auto)")
        ->type_name("auto|cpu|cuda|hip")
        ->each([this](const std::string&) { device_given_ = true; });
    app.add_option("--timeout", flags_.timeout_seconds,
                   "Seconds to wait for each RPC (default 300)")
        ->check(CLI::Range(0.001, 1e6).description(""));
  }

  CLI::App& AddVerb(const char* name, const char* help, Verb verb) {
    CLI::App& command = *app_.add_subcommand(name, help);
    command.callback([this, verb] { verb_ = verb; });
    AddServerOptions(command);
    command.add_flag("--json", flags_.json, "Print JSON");
    return command;
  }

  CLI::App& AddFileVerb(const char* name, const char* help, Verb verb,
                        const std::vector<const char*>& inputs) {
    CLI::App& command = AddVerb(name, help, verb);
    for (const char* input : inputs) {
      command
          .add_option_function<std::string>(
              input, [this](const std::string& path) { flags_.inputs.push_back(path); },
              "A safetensors file")
          ->required();
    }
    command.add_option("-o,--output", flags_.output, "The safetensors file to write")->required();
    command.add_flag("--force", flags_.force, "Replace the output if it exists");
    return command;
  }

  // CLI11 would read an empty value into an optional as no value at all.
  static CLI::Option* AddText(CLI::App& command, const char* name,
                              std::optional<std::string>& value, const char* help) {
    return command.add_option_function<std::string>(
        name, [&value](const std::string& text) { value = text; }, help);
  }

  template <typename Enum>
  static CLI::Option* AddChoice(CLI::App& command, const char* name,
                                std::optional<std::string>& value, const char* help) {
    return AddText(command, name, value, help)->type_name(Choices<Enum>());
  }

  void AddRecipeOptions(CLI::App& command) {
    const RecipeOptions options;
    ForEachOption(
        options, [&]<typename T>(const char* name, const std::optional<T>&, const char* help) {
          const std::string flag = absl::StrCat("--", name);
          const auto store = [this, name](const std::string& text) { flags_.recipe[name] = text; };
          CLI::Option* const option =
              std::is_same_v<T, bool> ? command.add_flag_callback(
                                            flag, [store] { store("true"); }, help)
                                      : command.add_option_function<std::string>(flag, store, help)
                                            ->type_name(Choices<T>());
          option->group("Recipe")->required(std::is_same_v<T, Format>);
        });
  }

  CLI::App app_{
      "Quantizes, dequantizes and multiplies MXFP8, MXFP4, NVFP4 and blockwise FP8 tensors.",
      "blockscale"};
  Flags flags_;
  Verb verb_ = nullptr;
  bool device_given_ = false;
};

}  // namespace
}  // namespace blockscale::cli

int main(int argc, char** argv) try {
  return blockscale::cli::CommandLine().Run(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "blockscale: " << error.what() << "\n";
  return 1;
}
