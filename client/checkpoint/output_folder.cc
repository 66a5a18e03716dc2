#include "client/checkpoint/output_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_split.h"

namespace blockscale::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int kMostParts = 10'000;
// On a finished config.json, where the file system allows. It is no part of the model's bytes.
constexpr const char* kAttribute = "user.blockscale.plan";

absl::Status Failed(const std::error_code& error, const char* doing, const fs::path& path) {
  errno = error.value();
  return error ? SystemError(doing, path) : absl::OkStatus();
}

absl::Status MakeFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return Failed(error, "create the folder", path);
}

absl::Status Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return Failed(error, "remove", path);
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// Keeps the renames so far ahead of those to come, across a power cut.
void SyncFolder(const fs::path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid()) fsync(folder.get());
}

// `length` 0 reaches to the end. Gives the range as fcntl leaves it.
std::optional<struct flock> Lock(const Descriptor& file, int command, int16_t type, off_t byte,
                                 off_t length = 1) {
  struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = length};
  if (TEMP_FAILURE_RETRY(fcntl(file.get(), command, &range)) != 0) return std::nullopt;
  return range;
}

// Tells plans and sources apart. It has no path in it, since workers may mount the source anywhere.
// The samples catch a file that was replaced by a tool that keeps times.
absl::StatusOr<std::string> Fingerprint(const Folder& source, const Plan& plan) {
  constexpr int64_t kSamples = 32;
  size_t hash = 0;
  const auto add = [&](const auto&... pieces) {
    hash = std::hash<std::string>()(absl::StrCat(hash, " ", pieces...));
  };
  add(BLOCKSCALE_VERSION, ToString(plan.recipe), source.config.value_or(""),
      source.modelopt_config.value_or(""));
  for (const auto& file : source.shards) {
    add(file->name, " ", file->size, " ", file->modified);
    std::string sample(Smaller<int64_t>(file->size, 4096), '\0');
    for (int64_t i = 0; i <= kSamples; ++i) {
      BS_RETURN_IF_ERROR(file->Read((file->size - std::ssize(sample)) * i / kSamples,
                                    {reinterpret_cast<uint8_t*>(sample.data()), sample.size()}));
      add(sample);
    }
  }
  for (const auto& [name, text] : plan.texts) add(name, text);
  for (const ShardPlan& shard : plan.shards) {
    add(shard.header.bytes());
    for (const Job& job : shard.jobs) add(NameOf(job.action), job.weight->data->offset);
  }
  return absl::StrCat(hash);
}

std::string FingerprintOf(const fs::path& config) {
  std::string text(64, '\0');
  text.resize(Larger<ssize_t>(getxattr(config.c_str(), kAttribute, text.data(), text.size()), 0));
  return text;
}

}  // namespace

absl::StatusOr<PartOfWork> PartOfWork::Parse(const std::string& text) {
  const std::vector<std::string> halves = absl::StrSplit(text, '/');
  PartOfWork part;
  if (halves.size() != 2 || !absl::SimpleAtoi(halves[0], &part.number) ||
      !absl::SimpleAtoi(halves[1], &part.count) || part.count < 1 || part.count > kMostParts) {
    return Invalid(Quoted(text), " is not I/N, such as 1/4, with N from 1 to ", kMostParts);
  }
  if (part.number >= 1 && part.number <= part.count) return part;
  return Invalid("I runs from 1 to N, so ", Quoted(text), " is no part",
                 part.number == 0 ? "; add 1 to an index that starts at 0" : "");
}

std::vector<const ShardPlan*> PartOfWork::ShardsOf(const Plan& plan) const {
  std::set<std::pair<int64_t, int>> loads;
  for (int i = 1; i <= count; ++i) loads.emplace(0, i);
  std::vector<const ShardPlan*> own;
  for (const ShardPlan& shard : plan.shards) {
    const auto [load, lightest] = loads.extract(loads.begin()).value();
    loads.emplace(load + shard.source_bytes + 1, lightest);
    if (lightest == number) own.push_back(&shard);
  }
  return own;
}

absl::Status OutputFolder::CheckApart(const std::string& path, const Folder& source) {
  if (path.empty()) return Invalid("the output folder has no name");
  std::error_code error;
  const fs::path output = fs::weakly_canonical(fs::absolute(path), error);
  BS_RETURN_IF_ERROR(Failed(error, "reach", path));
  if (fs::exists(output, error) && !fs::is_directory(output, error))
    return Invalid("the output ", Quoted(path), " is not a folder");
  // By inode, which also sees through bind mounts.
  for (fs::path above = output; above.has_relative_path(); above = above.parent_path()) {
    if (fs::equivalent(above, source.path, error))
      return Invalid("the output ", Quoted(path), " must lie outside the source folder");
  }
  std::vector<fs::path> files;
  for (fs::directory_iterator entry(source.path, error), end; !error && entry != end;
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  for (const auto& shard : source.shards) files.emplace_back(shard->path);
  for (const fs::path& file : files) {
    constexpr int kMostHops = 40;
    fs::path hop = file;
    for (int i = 0; i < kMostHops && fs::is_symlink(hop, error); ++i) {
      hop = hop.parent_path() / fs::read_symlink(hop, error);
      if (fs::equivalent(hop.parent_path(), output, error))
        return Invalid("the source's ", Quoted(file.string()), " is a link into the output folder");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<OutputFolder> OutputFolder::Open(const std::string& path, const Folder& source,
                                                const Plan& plan, PartOfWork part, bool force) {
  BS_RETURN_IF_ERROR(CheckApart(path, source));
  OutputFolder folder(path, source, plan, part);
  BS_ASSIGN_OR_RETURN(const SideFiles side_files, SideFilesOf(source));
  folder.side_files_ = side_files.taken;
  folder.names_.insert(folder.side_files_.begin(), folder.side_files_.end());
  for (const auto& [name, text] : plan.texts) folder.names_.insert(name);
  for (const ShardPlan& shard : plan.shards) folder.names_.insert(shard.name);
  BS_RETURN_IF_ERROR(folder.Claim(force));
  return folder;
}

absl::StatusOr<std::vector<std::string>> OutputFolder::Displaced() const {
  static const RE2 kShard(R"(model(-\d{5}-of-\d{5})?\.safetensors)");
  static const RE2 kReadByLoaders(
      R"((tokenizer|chat_template).*|(.*_config|special_tokens_map|added_tokens)\.json)");
  std::set<std::string> candidates = names_;
  candidates.insert({kModelOptFile, kIndexFile});
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (RE2::FullMatch(name, kShard)) candidates.insert(name);
    if (!RE2::FullMatch(name, kReadByLoaders) || candidates.contains(name)) continue;
    return Invalid(Quoted((path_ / name).string()),
                   " is not the source's, and loaders would read it with the new model; remove it");
  }
  std::vector<std::string> present;
  for (const std::string& name : candidates) {
    if (fs::is_directory(fs::symlink_status(path_ / name, error)))
      return Invalid(Quoted((path_ / name).string()), " is a folder, where a file must go");
    if (Exists(path_ / name)) present.push_back(name);
  }
  return present;
}

absl::Status OutputFolder::Claim(bool force) {
  const auto check_vacant = [&]() -> absl::Status {
    BS_ASSIGN_OR_RETURN(const auto displaced, Displaced());
    if (force || displaced.empty()) return absl::OkStatus();
    return absl::AlreadyExistsError(absl::StrCat(Quoted((path_ / displaced[0]).string()),
                                                 " exists; pass --force to replace that model"));
  };
  BS_ASSIGN_OR_RETURN(fingerprint_, Fingerprint(*source_, *plan_));
  if (!Exists(work_)) {
    // A worker that is tried again after the last one finished has nothing to do.
    publishing_ =
        part_.count > 1 && !force && FingerprintOf(path_ / kConfigFile) == fingerprint_ &&
        std::ranges::all_of(names_, [&](const auto& name) { return Exists(path_ / name); });
    if (publishing_) return absl::OkStatus();
    BS_RETURN_IF_ERROR(check_vacant());
  }
  BS_RETURN_IF_ERROR(MakeFolders(work_));
  const std::string lock_path = work_ / "locks";
  locks_ = Descriptor(open(lock_path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (!locks_.valid() || !Lock(locks_, F_OFD_SETLKW, F_WRLCK, 0))
    return SystemError("lock", lock_path);
  const auto others = Lock(locks_, F_OFD_GETLK, F_WRLCK, 1, 0);
  const bool busy = !others || others->l_type != F_UNLCK;
  std::string recorded;
  std::ifstream(work_ / "plan") >> recorded;
  // A run that completed the folder while this one waited has taken the lock file away.
  if (!Exists(lock_path) || (busy && (recorded != fingerprint_ || part_.count == 1)) ||
      !Lock(locks_, F_OFD_SETLK, F_WRLCK, part_.number)) {
    return absl::AbortedError("another `blockscale convert` is writing " + Quoted(path_.string()));
  }
  publishing_ = recorded == fingerprint_ && Exists(work_ / "publishing");
  if (!publishing_) BS_RETURN_IF_ERROR(check_vacant());
  if (recorded != fingerprint_) {
    // Workers that run in turn must not undo each other unnoticed.
    if (!recorded.empty() && part_.count > 1 && !force) {
      return Invalid(Quoted(path_.string()),
                     " holds parts made with other options or from another source; give every "
                     "worker the same, or pass --force to start again");
    }
    for (const char* name : {"plan", "publishing", "done", "files", "temporary"})
      BS_RETURN_IF_ERROR(Remove(work_ / name));
  }
  for (const char* name : {"done", "files", "temporary"})
    BS_RETURN_IF_ERROR(MakeFolders(work_ / name));
  if (recorded != fingerprint_) BS_RETURN_IF_ERROR(WriteText(work_ / "plan", fingerprint_));
  SyncFolder(work_);
  Lock(locks_, F_OFD_SETLK, F_UNLCK, 0);
  return absl::OkStatus();
}

std::string OutputFolder::Temporary(const std::string& name) const {
  return work_ / "temporary" / absl::StrCat(name, ".", part_.number);
}

absl::Status OutputFolder::WriteText(const fs::path& path, std::string_view text) const {
  BS_ASSIGN_OR_RETURN(const auto file, StagedFile::Create(Temporary("text"), std::ssize(text)));
  BS_RETURN_IF_ERROR(file->Write(text));
  return file->Commit(path);
}

bool OutputFolder::Has(const ShardPlan& shard) const {
  struct stat status{};
  return publishing_ || (stat(Staged(shard.name).c_str(), &status) == 0 &&
                         status.st_size == shard.header.file_size());
}

absl::StatusOr<std::unique_ptr<StagedFile>> OutputFolder::Begin(const ShardPlan& shard) const {
  return StagedFile::Create(Temporary(shard.name), shard.header.file_size());
}

absl::Status OutputFolder::Commit(const ShardPlan& shard, StagedFile& file) const {
  return file.Commit(Staged(shard.name));
}

absl::StatusOr<std::vector<int>> OutputFolder::Finish() {
  std::vector<int> waiting;
  if (!locks_.valid()) return waiting;  // It was complete already.
  if (!Lock(locks_, F_OFD_SETLKW, F_WRLCK, 0)) return SystemError("lock", work_);
  if (!Exists(work_ / "plan")) return waiting;  // Another attempt at publishing has finished.
  if (!Exists(work_ / "publishing")) {
    const auto report = [&](int number) {
      return work_ / "done" / absl::StrCat(number, "-of-", part_.count);
    };
    SyncFolder(work_ / "files");
    BS_RETURN_IF_ERROR(WriteText(report(part_.number), ""));
    // A part with no shard counts too, or it could come late and find a model in its way.
    for (int number = 1; number <= part_.count; ++number) {
      if (!Exists(report(number))) waiting.push_back(number);
    }
    if (!waiting.empty()) {
      locks_ = Descriptor();
      return waiting;
    }
    BS_RETURN_IF_ERROR(StageRest());
  }
  BS_RETURN_IF_ERROR(Publish());
  return waiting;
}

absl::Status OutputFolder::StageRest() const {
  for (const ShardPlan& shard : plan_->shards) {
    if (!Has(shard))
      return Invalid(Quoted(Staged(shard.name).string()),
                     " has gone; run without --part to make it");
  }
  for (const std::string& name : side_files_) {
    BS_ASSIGN_OR_RETURN(const Mapping file, MapFile(source_->path / name));
    BS_RETURN_IF_ERROR(MakeFolders(Staged(name).parent_path()));
    BS_RETURN_IF_ERROR(WriteText(
        Staged(name), {reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size()}));
  }
  for (const auto& [name, text] : plan_->texts) BS_RETURN_IF_ERROR(WriteText(Staged(name), text));
  setxattr(Staged(kConfigFile).c_str(), kAttribute, fingerprint_.data(), fingerprint_.size(), 0);
  SyncFolder(work_ / "files");
  BS_RETURN_IF_ERROR(WriteText(work_ / "publishing", ""));
  SyncFolder(work_);
  return absl::OkStatus();
}

// May be repeated after a stop at any point.
absl::Status OutputFolder::Publish() {
  const auto move_out = [&](const std::string& name) {
    if (!Exists(Staged(name))) return absl::OkStatus();
    BS_RETURN_IF_ERROR(MakeFolders((path_ / name).parent_path()));
    if (rename(Staged(name).c_str(), (path_ / name).c_str()) == 0) return absl::OkStatus();
    return SystemError("create", path_ / name);
  };
  if (Exists(Staged(kConfigFile))) BS_RETURN_IF_ERROR(Remove(path_ / kConfigFile));
  SyncFolder(path_);
  BS_ASSIGN_OR_RETURN(const auto displaced, Displaced());
  for (const std::string& name : displaced) {
    if (!names_.contains(name)) BS_RETURN_IF_ERROR(Remove(path_ / name));
  }
  for (const std::string& name : names_) {
    if (name != kConfigFile) BS_RETURN_IF_ERROR(move_out(name));
  }
  SyncFolder(path_);
  BS_RETURN_IF_ERROR(move_out(kConfigFile));
  SyncFolder(path_);
  BS_RETURN_IF_ERROR(Remove(work_ / "plan"));
  BS_RETURN_IF_ERROR(Remove(work_ / "locks"));
  locks_ = Descriptor();  // NFS keeps an open file in its folder.
  return Remove(work_);
}

}  // namespace blockscale::checkpoint
