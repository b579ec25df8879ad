#pragma once

#include <functional>
#include <string>

// What Rondo and its Parquet plug-in share. Arrow's libraries are large, and a program that embeds
// Rondo may have a version of its own, so they are loaded only for a file that needs them.

namespace rondo {

/// Failures are std::runtime_error.
class ColumnarFile {
 public:
  virtual ~ColumnarFile() = default;

  /// The next row as a JSON object, or nothing at the end.
  virtual std::string next() = 0;
};

using IsWanted = std::function<bool(const std::string& column)>;

}  // namespace rondo

/// The caller owns the result. A column that is not wanted is not read, and has `true` in each row.
extern "C" rondo::ColumnarFile* rondo_open_columnar_1(const std::string& path,
                                                      const rondo::IsWanted& is_wanted);
