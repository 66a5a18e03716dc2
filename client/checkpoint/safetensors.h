// The safetensors container.
#pragma once

#include <map>

#include "client/checkpoint/files.h"
#include "kernels/format/tensor.h"

namespace blockscale {

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string dtype;  // As safetensors names it.
  Shape shape;
  ByteSpan bytes;
};

struct Safetensors {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
};

// The tensors point into `file`. Checks the header and that the data ranges tile the rest exactly.
absl::StatusOr<Safetensors> ParseSafetensors(ByteSpan file);

const char* SafetensorsNameOf(DType dtype);
std::optional<DType> DTypeOf(const StoredTensor& tensor);

// Declare every tensor, Open, fill each one's bytes, then Commit.
class SafetensorsWriter {
 public:
  absl::Status Declare(const std::string& name, const std::string& dtype, const Shape& shape);
  absl::Status Open(const std::string& path, const Metadata& metadata, bool replace);
  std::span<uint8_t> BytesOf(const std::string& name) const;
  absl::Status Commit() { return file_->Commit(); }

 private:
  struct Entry {
    std::string dtype;
    Shape shape;
    int bits = 0;
    int64_t bytes = 0;
    int64_t offset = 0;
  };

  std::map<std::string, Entry> entries_;
  std::unique_ptr<OutputFile> file_;
  int64_t data_start_ = 0;
};

}  // namespace blockscale
