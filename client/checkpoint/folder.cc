#include "client/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/checkpoint/index.h"
#include "re2/re2.h"

namespace blockscale::checkpoint {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr size_t kLongestConfig = 16 << 20;
constexpr size_t kLongestIndex = 128 << 20;
constexpr size_t kLongestName = 1024;
constexpr const char* kFetchAgain = "download or copy it again";
constexpr const char* kRewriteIndex = "write the index again from the shards";

int64_t ModifiedTime(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

absl::StatusOr<std::string> ReadText(const fs::path& path, size_t longest) {
  BS_ASSIGN_OR_RETURN(const Mapping file, MapFile(path));
  const std::string_view text(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  if (text.starts_with("version https://git-lfs"))
    return Invalid("it is a Git LFS pointer; fetch the real file with `git lfs pull`");
  if (text.size() > longest)
    return Invalid("it has ", text.size(), " bytes, and the limit is ", longest);
  return std::string(text);
}

absl::StatusOr<Names> NamesIn(const fs::path& folder) {
  std::error_code error;
  Names names;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  errno = error.value();
  if (error) return SystemError("read the folder", folder);
  return names;
}

bool EndsWithAny(const std::string& name, std::initializer_list<const char*> endings) {
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

bool IsPickle(const std::string& name) {
  return EndsWithAny(name, {".bin", ".pt", ".pth", ".ckpt"});
}

bool HoldsWeights(const std::string& name) {
  return IsPickle(name) || EndsWithAny(name, {".safetensors", ".index.json", ".h5", ".msgpack",
                                              ".gguf", ".onnx", ".onnx_data", ".ot", ".tflite"});
}

// Other pickles are things that a model needs, such as a table of voices.
bool CopiesModel(const std::string& name) {
  static const RE2 kOfTraining("model|consolidated|optimizer|scheduler|rng_state|training_args");
  return HoldsWeights(name) && (!IsPickle(name) || RE2::PartialMatch(name, kOfTraining));
}

// Without an index: the single file, or else every numbered shard, or else whatever is there.
Names ShardsByName(const Names& present) {
  if (present.contains(kSingleFile)) return {kSingleFile};
  static const RE2 kNumbered(R"((.*)-\d{5}-of-(0\d{4})\.safetensors)");
  Names shards;
  std::string stem;
  int count = 0;
  for (const std::string& name : present) {
    if (!name.ends_with(".safetensors") || name.starts_with('.')) continue;
    shards.insert(name);
    if (count == 0) RE2::FullMatch(name, kNumbered, &stem, &count);
  }
  for (int i = 1; i <= count; ++i)
    shards.insert(absl::StrFormat("%s-%05d-of-%05d.safetensors", stem, i, count));
  return shards;
}

absl::Status NoWeights(const std::string& path, const Names& present) {
  if (present.contains(kWorkFolder)) {
    return Invalid(Quoted(path),
                   " is an unfinished conversion; run the same `blockscale convert` again");
  }
  const auto pickle = std::ranges::find_if(present, IsPickle);
  if (pickle == present.end()) return Invalid(Quoted(path), " holds no safetensors file");
  return Invalid(Quoted(path), " holds a pickle checkpoint, ", Quoted(*pickle),
                 ", and no safetensors file; load it in transformers and save it again");
}

absl::Status AddShard(const std::string& name, Folder& folder, Findings& findings) {
  const std::string path = folder.path / name;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0)
    return errno == ENOENT ? Invalid("this shard is missing") : SystemError("open", path);
  BS_ASSIGN_OR_RETURN(const Mapping mapping, MapFile(path));
  BS_ASSIGN_OR_RETURN(const Safetensors contents, ParseSafetensors(mapping.bytes));
  const auto file = std::make_shared<const ShardFile>(
      ShardFile{name, path, status.st_size, ModifiedTime(status)});
  folder.shards.push_back(file);
  for (const auto& [key, stored] : contents.tensors) {
    if (key.size() > kLongestName)
      return Invalid("the name ", Quoted(key), " has more than ", kLongestName, " bytes");
    const auto [place, fresh] = folder.tensors.try_emplace(
        key, Tensor{key, stored.dtype, stored.shape, file,
                    stored.bytes.data() - mapping.bytes.data(), std::ssize(stored.bytes)});
    if (fresh) continue;
    findings.push_back(
        {"index", key,
         absl::StrCat("it is in both ", Quoted(place->second.file->name), " and ", Quoted(name)),
         "remove the stale copy"});
  }
  return absl::OkStatus();
}

void CompareIndex(const Index& index, const Names& unread, const Folder& folder,
                  Findings& findings) {
  for (const auto& [name, file] : index.files) {
    const Tensor* const tensor = folder.Find(name);
    if (unread.contains(file) || (tensor != nullptr && tensor->file->name == file)) continue;
    findings.push_back({"index", name,
                        absl::StrCat("the index puts it in ", Quoted(file), ", but it is in ",
                                     tensor == nullptr ? "no shard" : Quoted(tensor->file->name)),
                        tensor == nullptr ? "restore the tensor" : kRewriteIndex});
  }
  int64_t total = 0;
  for (const auto& [name, tensor] : folder.tensors) {
    total += tensor.bytes;
    if (index.files.contains(name)) continue;
    findings.push_back(
        {"incomplete-index", name,
         absl::StrCat("it is in ", Quoted(tensor.file->name), ", but not in the index"),
         kRewriteIndex});
  }
  if (!index.has_metadata) {
    findings.push_back({"incomplete-index", kIndexFile,
                        "it has no metadata, which transformers requires",
                        absl::StrCat(R"(add "metadata": {"total_size": )", total, "}")});
  } else if (unread.empty() && index.total_size.value_or(total) != total) {
    findings.push_back({"incomplete-index", kIndexFile,
                        absl::StrCat("its total_size is ", *index.total_size),
                        absl::StrCat("set it to ", total), false});
  }
}

}  // namespace

absl::Status ShardFile::Read(int64_t offset, std::span<uint8_t> bytes) const {
  // Opened each time, since a model may have more shards than a process has descriptors.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid()) return SystemError("open", path);
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(file.get(), bytes.data(), bytes.size(), offset));
    if (count < 0) return SystemError("read", path);
    if (count == 0) break;
    bytes = bytes.subspan(count);
    offset += count;
  }
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return SystemError("read", path);
  if (bytes.empty() && status.st_size == size && ModifiedTime(status) == modified)
    return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(Quoted(path), " changed while it was being read"));
}

absl::StatusOr<float> Tensor::ReadScalar() const {
  const DType type = float_type().value();
  uint8_t value[4]{};
  BS_RETURN_IF_ERROR(Read(0, std::span(value).first(SizeOf(type))));
  return LoadValue(type, value, 0);
}

absl::StatusOr<Folder> Folder::Open(const std::string& path, Findings& findings) {
  if (std::error_code ignored; fs::is_regular_file(path, ignored))
    return Invalid(Quoted(path), " is a file; name the model's folder");
  BS_ASSIGN_OR_RETURN(const Names present, NamesIn(path));
  Folder folder{path};
  const auto read = [&](const char* name,
                        size_t longest) -> absl::StatusOr<std::optional<std::string>> {
    if (!present.contains(name)) return std::nullopt;
    return Within(Quoted((folder.path / name).string()), ReadText(folder.path / name, longest));
  };
  BS_ASSIGN_OR_RETURN(folder.config, read(kConfigFile, kLongestConfig));
  BS_ASSIGN_OR_RETURN(folder.modelopt_config, read(kModelOptFile, kLongestConfig));
  BS_ASSIGN_OR_RETURN(const auto index_text, read(kIndexFile, kLongestIndex));
  if (present.contains(kWorkFolder) && !folder.config) return NoWeights(path, present);

  std::optional<Index> index;
  Names shards;
  if (index_text) {
    BS_ASSIGN_OR_RETURN(
        index, Within(Quoted((folder.path / kIndexFile).string()), Index::Parse(*index_text)));
    for (const auto& [tensor, file] : index->files) shards.insert(file);
  } else {
    shards = ShardsByName(present);
  }
  if (shards.empty()) return NoWeights(path, present);

  Names unread;
  for (const std::string& name : shards) {
    const absl::Status status = AddShard(name, folder, findings);
    if (status.ok()) continue;
    unread.insert(name);
    findings.push_back({"shard", name, std::string(status.message()), kFetchAgain});
  }
  if (index) {
    CompareIndex(*index, unread, folder, findings);
  } else if (!shards.contains(kSingleFile)) {
    findings.push_back({"incomplete-index", kIndexFile,
                        "it is missing, and so is model.safetensors",
                        "write an index of the shards, or give a single file that name"});
  }
  for (const std::string& name : present) {
    if (!name.ends_with(".safetensors") || name.starts_with('.') || shards.contains(name)) continue;
    // transformers takes the single file, and vLLM the index.
    findings.push_back({"stray-shard", name, "it lies beside the model's shards, and is not read",
                        "remove it if it is stale", name == kSingleFile});
  }
  return folder;
}

const Tensor* Folder::Find(const std::string& name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

absl::StatusOr<SideFiles> SideFilesOf(const Folder& folder) {
  Names own{kConfigFile, kModelOptFile, kIndexFile, "lost+found"};
  for (const auto& shard : folder.shards) own.insert(shard->name);
  const Names stale{"params.json", "quantization_config.json", "recipe.yaml"};
  // sentence-transformers lists there the subfolders that hold its other layers.
  const std::string modules = ReadText(folder.path / "modules.json", kLongestConfig).value_or("");
  SideFiles files;
  std::vector<fs::path> pending{""};
  while (!pending.empty()) {
    const fs::path relative = std::move(pending.back());
    pending.pop_back();
    const absl::StatusOr<Names> names = NamesIn(folder.path / relative);
    if (!names.ok()) return names.status();
    if (!relative.empty() && std::ranges::any_of(*names, HoldsWeights) &&
        !absl::StrContains(modules, '"' + relative.string() + '"')) {
      files.left.push_back(relative);
      continue;
    }
    for (const std::string& name : *names) {
      if (name.starts_with('.') || (relative.empty() && own.contains(name))) continue;
      if (relative.empty() && (stale.contains(name) || CopiesModel(name))) {
        files.left.push_back(name);
        continue;
      }
      const fs::path path = folder.path / relative / name;
      std::error_code error;
      const fs::file_status status = fs::status(path, error);
      errno = error.value();
      if (error) return SystemError("read", path);
      if (fs::is_directory(status) && !fs::is_symlink(path, error))
        pending.push_back(relative / name);
      if (!fs::is_regular_file(status)) continue;
      if (absl::StrContains(name, "token") || name.ends_with(".json") || name.ends_with(".model"))
        BS_RETURN_IF_ERROR(Within(Quoted(path.string()), ReadText(path, SIZE_MAX).status()));
      files.taken.push_back(relative / name);
    }
  }
  return files;
}

}  // namespace blockscale::checkpoint
