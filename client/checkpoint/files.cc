#include "client/checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>

namespace blockscale {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Mapping> Map(const Descriptor& file, size_t size, int protection,
                            const std::string& path) {
  if (size == 0) return Mapping{};
  void* const address = mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) return SystemError("map", path);
  return Mapping{{static_cast<uint8_t*>(address), size},
                 {address, [size](void* mapped) { munmap(mapped, size); }}};
}

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

absl::Status Exists(const std::string& path) {
  return absl::AlreadyExistsError(
      absl::StrCat(Quoted(path), " exists; pass --force to replace it"));
}

}  // namespace

absl::Status SystemError(const std::string& doing, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", doing, " ", Quoted(path)));
}

absl::StatusOr<Mapping> MapFile(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file.valid() || fstat(file.get(), &status) != 0) return SystemError("open", path);
  if (S_ISDIR(status.st_mode))
    return Invalid(Quoted(path), " is a folder; name a safetensors file in it");
  if (!S_ISREG(status.st_mode)) return Invalid(Quoted(path), " is not a regular file");
  return Map(file, status.st_size, PROT_READ, path);
}

absl::Status OutputFile::CheckPath(const std::string& path, bool replace) {
  std::error_code ignored;
  const fs::file_status target = fs::status(path, ignored);
  if (!fs::path(path).has_filename() || (fs::exists(target) && !fs::is_regular_file(target))) {
    return Invalid("the output ", Quoted(path),
                   " must be a regular file, not a folder or a device");
  }
  if (!replace && fs::exists(fs::symlink_status(path, ignored))) return Exists(path);
  return access(FolderOf(path).c_str(), W_OK) == 0 ? absl::OkStatus() : SystemError("write", path);
}

OutputFile::OutputFile(std::string path, bool replace)
    : path_(std::move(path)),
      replace_(replace),
      temporary_path_(FolderOf(path_) /
                      absl::StrCat(".blockscale-", std::random_device()(), ".partial")) {}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               int64_t size, bool replace) {
  BS_RETURN_IF_ERROR(CheckPath(path, replace));
  auto file = std::make_unique<OutputFile>(path, replace);
  // A file with no name leaves nothing behind, even after SIGKILL. Network file systems have none.
  file->descriptor_ =
      Descriptor(open(FolderOf(path).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  if (!file->descriptor_.valid()) {
    file->descriptor_ = Descriptor(
        open(file->temporary_path_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
    if (!file->descriptor_.valid()) return SystemError("create", path);
    file->has_temporary_name_ = true;
  }
  // A private file stays private when it is replaced.
  if (struct stat old{}; stat(path.c_str(), &old) == 0)
    fchmod(file->descriptor_.get(), old.st_mode & 0777);
  errno = posix_fallocate(file->descriptor_.get(), 0, size);
  if (errno != 0) return SystemError(absl::StrCat("reserve ", size, " bytes for"), path);
  BS_ASSIGN_OR_RETURN(file->mapping_, Map(file->descriptor_, size, PROT_READ | PROT_WRITE, path));
  return file;
}

OutputFile::~OutputFile() {
  if (has_temporary_name_) unlink(temporary_path_.c_str());
}

absl::Status OutputFile::Commit() {
  mapping_ = {};
  if (fdatasync(descriptor_.get()) != 0) return SystemError("write", path_);
  if (!has_temporary_name_) {
    const std::string unnamed = absl::StrCat("/proc/self/fd/", descriptor_.get());
    const std::string& name = replace_ ? temporary_path_ : path_;
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      return errno == EEXIST ? Exists(name) : SystemError("create", path_);
    }
    if (!replace_) return absl::OkStatus();
    has_temporary_name_ = true;
  }
  BS_RETURN_IF_ERROR(CheckPath(path_, replace_));
  if (rename(temporary_path_.c_str(), path_.c_str()) != 0) return SystemError("create", path_);
  has_temporary_name_ = false;
  return absl::OkStatus();
}

}  // namespace blockscale
