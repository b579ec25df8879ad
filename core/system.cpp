#include "rondo/core/system.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace rondo {
namespace {

namespace fs = std::filesystem;

// The number after `key` on some line of the file; with no key, the file's first number.
std::optional<std::size_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::size_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

struct CgroupFiles {
  const char* line_marker;
  const char* mount;
  const char* limit;
  const char* used_key;  // in memory.stat; the page cache is left out, as it gives way
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"0::", "sys/fs/cgroup", "memory.max", "anon "},
    {":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "}};

// A limit may be set on this process's group or on any above it.
std::size_t cgroup_room(const fs::path& root) {
  std::size_t room = SIZE_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const CgroupFiles& files : kCgroupVersions) {
      if (line.find(files.line_marker) == std::string::npos) continue;
      for (fs::path group = line.substr(line.find(":/") + 1);; group = group.parent_path()) {
        const fs::path folder = root / files.mount / group.relative_path();
        if (const auto limit = read_number(folder / files.limit)) {
          const std::size_t used = read_number(folder / "memory.stat", files.used_key).value_or(0);
          room = std::min(room, *limit - std::min(*limit, used));
        }
        if (!group.has_relative_path()) break;
      }
    }
  }
  return room;
}

std::string first_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

}  // namespace

std::size_t available_host_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  const std::size_t free =
      kibibytes ? *kibibytes * 1024 : ::sysconf(_SC_AVPHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  return std::min(free, cgroup_room(root));
}

bool has_nvidia_card(const fs::path& root) {
  std::error_code absent;
  if (fs::exists(root / "dev/nvidiactl", absent)) return true;
  if (fs::exists(root / "usr/lib/wsl/lib/libcuda.so.1", absent)) return true;
  for (const auto& device : fs::directory_iterator(root / "sys/bus/pci/devices", absent)) {
    if (first_word(device.path() / "vendor") == "0x10de" &&
        first_word(device.path() / "class").starts_with("0x03")) {  // a display controller
      return true;
    }
  }
  return false;
}

}  // namespace rondo
