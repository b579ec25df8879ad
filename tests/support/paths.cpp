#include "rondo/tests/support/paths.h"

#include <cstdlib>

namespace rondo::test {

std::filesystem::path fixtures_dir() { return RONDO_SOURCE_DIR "/tests/fixtures"; }

std::filesystem::path shared_dir() { return RONDO_SHARED_DIR; }

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "rondo-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw Error("cannot create " + name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace rondo::test
