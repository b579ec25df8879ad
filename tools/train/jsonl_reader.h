#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/core/file.h"

namespace rondo {

/// Reads the lines of a JSONL file or pipe, a batch at a time. It refuses a file that starts like
/// another format, and names that format.
class JsonlReader {
 public:
  struct Line {
    /// From 1.
    std::int64_t number;
    std::string_view text;
  };

  explicit JsonlReader(const std::filesystem::path& path);

  /// Some lines that are not blank, valid until the next call. None means the end.
  std::vector<Line> next_batch();

 private:
  void read_more();
  std::vector<Line> take_whole_lines();

  File file_;
  std::string buffer_;
  /// The bytes of `buffer_` that were handed out.
  std::size_t taken_ = 0;
  std::int64_t next_number_ = 1;
  bool at_end_ = false;
};

}  // namespace rondo
