#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "rondo/core/dtype.h"

namespace rondo {

/// The --out of a command that writes one model or adapter.
class ModelDestination {
 public:
  /// Throws unless the flags allow that.
  ModelDestination(std::filesystem::path out, bool overwrite, std::optional<DType> save_dtype);

  /// A new folder appears whole or not at all.
  void write(const std::function<void(const std::filesystem::path&)>& write_into) const;

 private:
  std::filesystem::path out_;
};

}  // namespace rondo
