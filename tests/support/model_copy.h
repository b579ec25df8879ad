#pragma once

#include <functional>
#include <map>
#include <string>

#include "rondo/core/json.h"
#include "rondo/core/tensor.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {

/// A copy of one of the fixture models, for a test to change.
class ModelCopy {
 public:
  using Tensors = std::map<std::string, Tensor>;

  explicit ModelCopy(const std::string& name);

  const std::filesystem::path& path() const { return folder_.path(); }
  /// Applies a JSON merge patch to config.json.
  void patch_config(const Json& patch) const;
  void change_weights(const std::function<void(Tensors&)>& change) const;

 private:
  TempDir folder_;
};

/// Every tensor of a model folder.
ModelCopy::Tensors read_tensors(const std::filesystem::path& folder);

/// The objects of a JSONL file.
std::vector<Json> read_json_lines(const std::filesystem::path& file);

}  // namespace rondo::test
