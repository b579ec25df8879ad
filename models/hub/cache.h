#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "rondo/core/log.h"

namespace rondo::hub {

/// Whether `name` is safe as one part of a path or URL: letters, digits, '_', and after the first
/// character also '.' and '-'. Every name that a server or an index supplies must pass this.
bool is_plain_name(std::string_view name);

/// Whether `text` is that many hexadecimal digits, as a commit and a hash are.
bool is_hex(std::string_view text, std::size_t digits);
constexpr std::size_t kCommitDigits = 40;

/// An exclusive flock(2), which is what huggingface_hub takes too.
class DownloadLock {
 public:
  DownloadLock(const std::filesystem::path& path, const Log& log);
  DownloadLock(const DownloadLock&) = delete;
  DownloadLock& operator=(const DownloadLock&) = delete;
  ~DownloadLock();

 private:
  int descriptor_ = -1;
};

/// One model's part of the Hugging Face cache:
///
///     models--ORG--NAME/blobs/ETAG              a file's bytes; ETAG.incomplete until verified
///     models--ORG--NAME/snapshots/COMMIT/FILE   a link to ../../blobs/ETAG
///     models--ORG--NAME/.no_exist/COMMIT/FILE   says that the commit has no such file
///     models--ORG--NAME/trees/COMMIT.json       the commit's files, if Python has listed them
///     models--ORG--NAME/refs/REVISION           the commit of a branch or a tag
///     .locks/models--ORG--NAME/ETAG.lock
class ModelCache {
 public:
  ModelCache(const std::filesystem::path& cache, std::string id);

  std::filesystem::path blob(const std::string& etag) const { return root_ / "blobs" / etag; }
  std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }
  std::filesystem::path snapshot(const std::string& commit) const {
    return root_ / "snapshots" / commit;
  }

  /// A commit is its own.
  std::optional<std::string> commit_of(const std::string& revision) const;
  /// Whether the commit has this file on the hub, if the cache knows.
  std::optional<bool> exists_upstream(const std::string& commit, const std::string& file) const;

  void link(const std::string& commit, const std::string& file, const std::string& etag) const;
  void mark_absent(const std::string& commit, const std::string& file) const;
  void set_commit(const std::string& revision, const std::string& commit, const Log& log) const;

 private:
  std::filesystem::path root_;
  std::filesystem::path locks_;
};

}  // namespace rondo::hub
