#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace rondo {

/// The 128-bit XXH3 of all that is added, however it is cut into pieces. It finds damage and
/// differences, and is no defence against a forger.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  Checksum& add(const void* data, std::size_t bytes);
  Checksum& add(std::string_view text) { return add(text.data(), text.size()); }
  /// 32 hexadecimal digits, as `xxhsum -H2` prints them.
  std::string hex() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// `on_progress` is called every few hundred kilobytes, and may throw.
std::string checksum_of_file(const std::filesystem::path& path,
                             const std::function<void()>& on_progress = {});

}  // namespace rondo
