#include "client/checkpoint/staged_file.h"

#include <fcntl.h>

namespace blockscale::checkpoint {

absl::StatusOr<std::unique_ptr<StagedFile>> StagedFile::Create(const std::string& path,
                                                               int64_t size) {
  unlink(path.c_str());
  Descriptor descriptor(open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
  if (!descriptor.valid()) return SystemError("create", path);
  // A full disk shows here, where the file system can reserve space, and otherwise in Write.
  const bool reserved = size == 0 ||
                        TEMP_FAILURE_RETRY(fallocate(descriptor.get(), 0, 0, size)) == 0 ||
                        errno == EOPNOTSUPP;
  absl::Status status =
      reserved ? absl::OkStatus() : SystemError(absl::StrCat("reserve ", size, " bytes for"), path);
  auto file = std::make_unique<StagedFile>(path, std::move(descriptor));
  if (!status.ok()) return status;
  return file;
}

StagedFile::~StagedFile() {
  if (!path_.empty()) unlink(path_.c_str());
}

absl::Status StagedFile::Write(int64_t offset, ByteSpan bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(file_.get(), bytes.data(), bytes.size(), offset));
    if (count <= 0) return SystemError("write", path_);
    bytes = bytes.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status StagedFile::Write(std::string_view start) const {
  return Write(0, {reinterpret_cast<const uint8_t*>(start.data()), start.size()});
}

void StagedFile::StartFlush() const { sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE); }

absl::Status StagedFile::Commit(const std::string& path) {
  if (fdatasync(file_.get()) != 0) return SystemError("write", path_);
  if (rename(path_.c_str(), path.c_str()) != 0) return SystemError("create", path);
  path_.clear();
  return absl::OkStatus();
}

}  // namespace blockscale::checkpoint
