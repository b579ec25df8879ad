#include "rondo/core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/write_guard.h"

namespace rondo {
namespace {

std::string reason() { return std::generic_category().message(errno); }

int open_for_writing(const std::filesystem::path& path, int flags) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
  if (descriptor < 0) fail<Error>("{}: cannot write: {}", path.string(), reason());
  return descriptor;
}

}  // namespace

File::File(int descriptor, std::filesystem::path path)
    : descriptor_(descriptor), path_(std::move(path)) {}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("{}: cannot open: {}. Check the path.", path.string(), reason());
  File file(descriptor, path);
  struct stat status {};
  if (::fstat(descriptor, &status) == 0 && S_ISDIR(status.st_mode)) {
    fail("{}: this is a folder. Give the path of a file.", path.string());
  }
  return file;
}

File File::create(const std::filesystem::path& path) {
  return {open_for_writing(path, O_TRUNC), path};
}

File File::append(const std::filesystem::path& path) {
  return {open_for_writing(path, O_APPEND), path};
}

std::uint64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) fail("{}: cannot read: {}", path_.string(), reason());
  return status.st_size;
}

std::size_t File::read_some(void* out, std::size_t bytes) {
  while (true) {
    const ssize_t count = ::read(descriptor_, out, bytes);
    if (count >= 0) return count;
    if (errno != EINTR) fail("{}: cannot read: {}", path_.string(), reason());
  }
}

void File::read_at(std::uint64_t offset, void* out, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(out) + done, bytes - done,
                                  static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("{}: cannot read: {}", path_.string(), reason());
    if (count == 0) fail("{}: the file ends early, at byte {}", path_.string(), offset + done);
    done += count;
  }
}

void File::write(const void* data, std::size_t bytes) {
  const WriteGuard guard;
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail<Error>("{}: cannot write: {}", path_.string(), reason());
    done += count;
  }
}

void File::write_at(std::uint64_t offset, std::string_view text) {
  const WriteGuard guard;
  for (std::size_t done = 0; done < text.size();) {
    const ssize_t count = ::pwrite(descriptor_, text.data() + done, text.size() - done,
                                   static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail<Error>("{}: cannot write: {}", path_.string(), reason());
    done += count;
  }
}

void File::truncate(std::uint64_t size) {
  const WriteGuard guard;
  if (::ftruncate(descriptor_, static_cast<off_t>(size)) != 0) {
    fail<Error>("{}: cannot write: {}", path_.string(), reason());
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) fail<Error>("{}: cannot write: {}", path_.string(), reason());
}

std::string read_file(const std::filesystem::path& path) {
  File file = File::open(path);
  std::string contents(file.size() + 1, '\0');
  std::size_t used = 0;
  while (const std::size_t count = file.read_some(&contents[used], contents.size() - used)) {
    used += count;
    if (used == contents.size()) contents.resize(2 * used);  // a pipe has no size
  }
  contents.resize(used);
  return contents;
}

void write_file(const std::filesystem::path& path, std::string_view contents) {
  File file = File::create(path);
  file.write(contents);
  file.sync();
}

}  // namespace rondo
