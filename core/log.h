#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace rondo {

/// Where the library sends what a person should see; it never prints. Any member may be empty.
/// Members are called on the thread that called the library.
struct Log {
  std::function<void(std::string_view message)> info;
  std::function<void(std::string_view message)> warning;
  /// A download has `done` of `total` bytes.
  std::function<void(std::string_view file, std::uint64_t done, std::uint64_t total)> download;
  /// An evaluation has run `done` of `total` batches.
  std::function<void(std::int64_t done, std::int64_t total)> evaluation;
};

}  // namespace rondo
