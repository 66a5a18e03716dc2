// The files of a Hugging Face model folder, and where each tensor lies in them.
#pragma once

#include <filesystem>
#include <optional>

#include "client/checkpoint/finding.h"
#include "client/checkpoint/safetensors.h"

namespace blockscale::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kModelOptFile = "hf_quant_config.json";
inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
// In an output folder, for as long as it is unfinished.
inline constexpr const char* kWorkFolder = ".blockscale-partial";

struct ShardFile {
  std::string name;
  std::string path;
  int64_t size = 0;
  int64_t modified = 0;  // In nanoseconds.

  // Fails if the file has changed since its header was read.
  absl::Status Read(int64_t offset, std::span<uint8_t> bytes) const;
};

struct Tensor {
  std::string name;
  std::string dtype;
  Shape shape;
  std::shared_ptr<const ShardFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;

  std::optional<DType> float_type() const { return DTypeOf({dtype}); }
  absl::Status Read(int64_t from, std::span<uint8_t> into) const {
    return file->Read(offset + from, into);
  }
  // REQUIRES: float_type, and at least one element.
  absl::StatusOr<float> ReadScalar() const;
  // Such as "U8 [4,32]".
  std::string Describe() const { return absl::StrCat(dtype, " ", ToString(shape)); }
};

struct Folder {
  // Reads no tensor data. What is wrong with the files goes to `findings`, and the rest is kept.
  static absl::StatusOr<Folder> Open(const std::string& path, Findings& findings);

  const Tensor* Find(const std::string& name) const;

  std::filesystem::path path;
  std::optional<std::string> config;
  std::optional<std::string> modelopt_config;
  std::vector<std::shared_ptr<const ShardFile>> shards;
  std::map<std::string, Tensor> tensors;
};

// By relative path: all but the model's own shards, index and configs, and hidden files.
struct SideFiles {
  std::vector<std::string> taken;  // Into a converted model, such as its tokenizer.
  std::vector<std::string> left;   // Other copies of the weights, and what describes them.
};

absl::StatusOr<SideFiles> SideFilesOf(const Folder& folder);

}  // namespace blockscale::checkpoint
