#include "rondo/models/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"

namespace rondo::hub {

namespace fs = std::filesystem;

bool is_plain_name(std::string_view name) {
  const auto is_word = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  };
  return !name.empty() && name.size() <= 200 && is_word(name.front()) &&
         std::all_of(name.begin(), name.end(),
                     [&](char c) { return is_word(c) || c == '.' || c == '-'; });
}

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

DownloadLock::DownloadLock(const fs::path& path, const Log& log) {
  fs::create_directories(path.parent_path());
  descriptor_ = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664);
  if (descriptor_ < 0) {
    throw fs::filesystem_error("cannot lock", path, {errno, std::generic_category()});
  }
  // On a file system without locks, the check of the finished file's size is the only guard.
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
  try {
    if (log.info)
      log.info(fmt::format("waiting for another download, which holds {}", path.string()));
  } catch (...) {
    ::close(descriptor_);
    throw;
  }
  while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
  }
}

DownloadLock::~DownloadLock() { ::close(descriptor_); }

ModelCache::ModelCache(const fs::path& cache, std::string id) {
  if (const std::size_t slash = id.find('/'); slash != id.npos) id.replace(slash, 1, "--");
  root_ = cache / ("models--" + id);
  locks_ = cache / ".locks" / root_.filename();
}

std::optional<std::string> ModelCache::commit_of(const std::string& revision) const {
  if (is_hex(revision, kCommitDigits)) return revision;
  if (!fs::is_regular_file(root_ / "refs" / revision)) return std::nullopt;
  std::string commit = read_file(root_ / "refs" / revision);
  commit.erase(commit.find_last_not_of("\r\n") + 1);
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<bool> ModelCache::exists_upstream(const std::string& commit,
                                                const std::string& file) const {
  if (fs::exists(root_ / ".no_exist" / commit / file)) return false;
  const fs::path listing = root_ / "trees" / (commit + ".json");
  if (!fs::exists(listing)) return std::nullopt;
  const Json tree = Json::parse(read_file(listing), nullptr, /*allow_exceptions=*/false);
  if (!tree.contains("files") || !tree["files"].is_object()) return std::nullopt;
  return tree["files"].contains(file);
}

void ModelCache::link(const std::string& commit, const std::string& file,
                      const std::string& etag) const {
  const fs::path path = snapshot(commit) / file;
  fs::create_directories(path.parent_path());
  fs::remove(path);  // A link whose blob was deleted.
  std::error_code no_links_here;
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), path, no_links_here);
  if (no_links_here) fs::rename(blob(etag), path);
}

void ModelCache::mark_absent(const std::string& commit, const std::string& file) const {
  // Best effort, so that a cache that is complete may be read-only.
  const fs::path path = root_ / ".no_exist" / commit / file;
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor >= 0) ::close(descriptor);
}

void ModelCache::set_commit(const std::string& revision, const std::string& commit,
                            const Log& log) const {
  if (commit_of(revision) == commit) return;
  const DownloadLock lock(locks_ / "refs.lock", log);
  const fs::path file = root_ / "refs" / revision;
  fs::create_directories(file.parent_path());
  write_file(root_ / "ref.incomplete", commit);
  fs::rename(root_ / "ref.incomplete", file);
}

}  // namespace rondo::hub
