#include "rondo/core/disk.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo {

namespace fs = std::filesystem;

void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

void publish(const fs::path& partial, const fs::path& target) {
  const fs::path parent = fs::absolute(target).parent_path();
  std::error_code error;
  const bool is_folder = fs::is_directory(partial, error);
  if (is_folder) {
    sync_folder(partial);
    // Swapping fails if there is no older one, or if the file system cannot do it.
    if (::renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
      sync_folder(parent);
      fs::remove_all(partial, error);
      return;
    }
    fs::remove_all(target, error);
  }
  fs::rename(partial, target, error);
  if (error) fail<Error>("{}: cannot write: {}", target.string(), error.message());
  sync_folder(parent);
}

TemporaryFolder::TemporaryFolder() {
  std::string name = fs::temp_directory_path() / "rondo-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr)
    fail<Error>("{}: cannot create: {}. Set TMPDIR to another folder.", name,
                std::generic_category().message(errno));
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void publish_folder(const fs::path& target, const std::function<void(const fs::path&)>& write) {
  const fs::path partial = partial_of(target);
  std::error_code ignored;
  fs::remove_all(partial, ignored);
  try {
    write(partial);
  } catch (...) {
    fs::remove_all(partial, ignored);
    throw;
  }
  publish(partial, target);
}

void replace_file(const fs::path& path, std::string_view contents) {
  write_file(partial_of(path), contents);
  publish(partial_of(path), path);
}

void remove_whole(const fs::path& path) {
  std::error_code error;
  fs::remove_all(partial_of(path), error);
  if (!fs::exists(fs::symlink_status(path, error))) return;
  fs::rename(path, partial_of(path), error);
  if (!error) fs::remove_all(partial_of(path), error);
  if (error) fail<Error>("{}: cannot remove: {}", path.string(), error.message());
}

fs::path nearest_existing(const fs::path& path) {
  std::error_code unreadable;
  fs::path nearest = fs::absolute(path);
  while (!fs::exists(nearest, unreadable) && nearest.has_relative_path())
    nearest = nearest.parent_path();
  return nearest;
}

std::optional<std::uint64_t> free_disk_bytes(const fs::path& path) {
  std::error_code error;
  const fs::space_info space = fs::space(nearest_existing(path), error);
  if (error || space.capacity == 0) return std::nullopt;  // some FUSE mounts report zeros
  return space.available;
}

std::uint64_t bytes_under(const fs::path& folder) {
  std::uint64_t bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code no_file;
    const std::uintmax_t size = entry->file_size(no_file);
    if (!no_file) bytes += size;
  }
  return bytes;
}

std::optional<FileLock> FileLock::try_to_take(const fs::path& path) {
  // NFS locks only what is open for writing.
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0)
    fail<Error>("{}: cannot write: {}", path.string(), std::generic_category().message(errno));
  FileLock lock(descriptor);
  if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return std::nullopt;
  return lock;
}

FileLock::FileLock(FileLock&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

FileLock::~FileLock() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

}  // namespace rondo
