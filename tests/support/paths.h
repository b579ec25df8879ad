#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "rondo/core/error.h"

namespace rondo::test {

/// tests/fixtures, which every clone has.
std::filesystem::path fixtures_dir();
/// Reference values and data beside the checkout, which a clone may lack.
std::filesystem::path shared_dir();

/// An empty folder that is removed with this object.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// The message of the E that `action` throws. Fails the test if it throws none.
template <class E = InputError, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  ADD_FAILURE() << "expected an error";
  return {};
}

}  // namespace rondo::test

#define SKIP_WITHOUT(path) \
  if (!std::filesystem::exists(path)) GTEST_SKIP() << (path) << " is absent"
