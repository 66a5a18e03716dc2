// An output file that is too large to map, and gets its name only when it is whole.
#pragma once

#include <memory>

#include "client/checkpoint/files.h"
#include "kernels/format/tensor.h"

namespace blockscale::checkpoint {

// Written in any order and from any thread. It is removed unless committed.
class StagedFile {
 public:
  static absl::StatusOr<std::unique_ptr<StagedFile>> Create(const std::string& path, int64_t size);

  StagedFile(std::string path, Descriptor file) : path_(std::move(path)), file_(std::move(file)) {}
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  absl::Status Write(int64_t offset, ByteSpan bytes) const;
  absl::Status Write(std::string_view start) const;
  // Starts writing to the disk what there is so far, so that Commit has little to wait for.
  void StartFlush() const;
  // Waits for the disk, then renames it.
  absl::Status Commit(const std::string& path);

 private:
  std::string path_;
  Descriptor file_;
};

}  // namespace blockscale::checkpoint
