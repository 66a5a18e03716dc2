// The folder that a conversion writes, shared by its workers and by its later attempts.
#pragma once

#include "client/checkpoint/plan.h"
#include "client/checkpoint/staged_file.h"

namespace blockscale::checkpoint {

struct PartOfWork {
  // Such as "2/8".
  static absl::StatusOr<PartOfWork> Parse(const std::string& text);

  // Every shard is in one part, and the parts have about the same bytes to read.
  std::vector<const ShardPlan*> ShardsOf(const Plan& plan) const;

  int number = 1;  // From 1.
  int count = 1;
};

// Everything is first made in a hidden work folder, which records the plan and the source that it
// is for. When every part has reported, the files move out of it, config.json last.
class OutputFolder {
 public:
  // Creates nothing. Refuses a path where writing would touch the source.
  static absl::Status CheckApart(const std::string& path, const Folder& source);
  // The source and the plan must outlive the result.
  static absl::StatusOr<OutputFolder> Open(const std::string& path, const Folder& source,
                                           const Plan& plan, PartOfWork part, bool force);

  // Whether an earlier run of the same plan on the same source made it.
  bool Has(const ShardPlan& shard) const;
  absl::StatusOr<std::unique_ptr<StagedFile>> Begin(const ShardPlan& shard) const;
  absl::Status Commit(const ShardPlan& shard, StagedFile& file) const;
  // Reports this part as done. Gives the parts that have not; with none, the folder is complete.
  absl::StatusOr<std::vector<int>> Finish();

 private:
  OutputFolder(const std::string& path, const Folder& source, const Plan& plan, PartOfWork part)
      : path_(path), work_(path_ / kWorkFolder), source_(&source), plan_(&plan), part_(part) {}

  absl::Status Claim(bool force);
  // Those of the folder's present files that the output replaces or makes stale.
  absl::StatusOr<std::vector<std::string>> Displaced() const;
  absl::Status WriteText(const std::filesystem::path& path, std::string_view text) const;
  absl::Status StageRest() const;
  absl::Status Publish();
  std::filesystem::path Staged(const std::string& name) const { return work_ / "files" / name; }
  std::string Temporary(const std::string& name) const;

  std::filesystem::path path_;
  std::filesystem::path work_;
  const Folder* source_;
  const Plan* plan_;
  PartOfWork part_;
  std::string fingerprint_;
  std::vector<std::string> side_files_;
  std::set<std::string> names_;  // Of all the output's files.
  // Byte 0 is locked while the folder's state changes, and byte I while part I runs.
  Descriptor locks_;
  bool publishing_ = false;  // An earlier run has moved the files out, or begun to.
};

}  // namespace blockscale::checkpoint
