#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>

// What it takes for files to outlive a crash. A failure is an Error that names the path.

namespace rondo {

/// Ends the name of a file or folder that is incomplete, and that nothing may read.
constexpr std::string_view kPartialSuffix = ".partial";

inline std::filesystem::path partial_of(std::filesystem::path path) {
  return path += kPartialSuffix;
}

/// Returns once the folder's list of names is on the disk, if its file system can tell.
void sync_folder(const std::filesystem::path& folder);

/// Gives a file or folder, whose files have been synced, the name `target`. What had that name goes
/// only once the new one is in its place, unless the file system cannot swap two folders.
void publish(const std::filesystem::path& partial, const std::filesystem::path& target);

/// Has `write` make the folder under another name, and then publishes it. A failure leaves none.
void publish_folder(const std::filesystem::path& target,
                    const std::function<void(const std::filesystem::path&)>& write);

/// A reader finds the old contents or the new, whenever the writer is killed.
void replace_file(const std::filesystem::path& path, std::string_view contents);

/// Renames it first, so that a kill leaves no part of it under its own name.
void remove_whole(const std::filesystem::path& path);

/// `path` if it exists, or else the nearest folder above it that does.
std::filesystem::path nearest_existing(const std::filesystem::path& path);
/// What this user can still write at `path`, which need not exist. Empty if that is unknown.
std::optional<std::uint64_t> free_disk_bytes(const std::filesystem::path& path);
/// Of all the files under a folder, or 0 if there is none.
std::uint64_t bytes_under(const std::filesystem::path& folder);

/// A new folder among the system's temporary files, which goes with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// An exclusive lock on a file, which ends with this object or with its process.
class FileLock {
 public:
  /// Creates the file if need be. Empty if another holds the lock. On a file system that has no
  /// locks, everyone gets it.
  static std::optional<FileLock> try_to_take(const std::filesystem::path& path);

  FileLock(FileLock&& other) noexcept;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

 private:
  explicit FileLock(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

}  // namespace rondo
