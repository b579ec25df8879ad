#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "rondo/core/parameter.h"
#include "rondo/core/safetensors.h"

namespace rondo {

/// A model folder's weights, matched with a model's parameters. Matching reads only headers.
class StoredWeights {
 public:
  /// Throws, naming the tensor, if one is missing, unused, or of the wrong shape. `aliases` maps a
  /// tied parameter's name to its other name; a folder may hold either, or equal copies.
  StoredWeights(const std::filesystem::path& folder, std::vector<NamedParameter> parameters,
                const std::map<std::string, std::string>& aliases);

  /// Whether the folder has a model.safetensors that its index does not name.
  bool has_stray_file() const { return has_stray_file_; }

  /// Streams them into the parameters on several threads. Returns each one's stored dtype.
  std::vector<DType> load() const;

 private:
  void check_equal(const StoredTensor& original, const StoredTensor& copy) const;

  SafetensorsReader reader_;
  std::vector<NamedParameter> parameters_;
  std::vector<StoredTensor> sources_;  // for each parameter
  std::vector<std::pair<StoredTensor, StoredTensor>> copies_;
  bool has_stray_file_;
};

constexpr std::uint64_t kShardBytes = 5'000'000'000;

/// Streams the parameters' master weights to `folder`, each in its own dtype.
void write_weights_folder(const std::filesystem::path& folder,
                          const std::vector<NamedParameter>& parameters,
                          const std::vector<DType>& dtypes);

}  // namespace rondo
