#pragma once

#include <filesystem>
#include <vector>

#include "rondo/core/parameter.h"
#include "rondo/core/safetensors.h"
#include "rondo/models/adapter_config.h"

namespace rondo {

/// A PEFT folder's weights. Names lack PEFT's prefix.
class StoredAdapter {
 public:
  /// Reads only the header.
  explicit StoredAdapter(const std::filesystem::path& folder);

  const SafetensorsReader& reader() const { return reader_; }
  /// Null if there is none.
  const StoredTensor* find(const std::string& name) const;
  /// Whether it has the same embedding and head, or just one of them.
  bool suits_tied_head() const;

  /// Throws, naming the tensor, unless it has exactly these. A tied head may be there as well.
  void check(const std::vector<NamedParameter>& parameters) const;
  void load(const std::vector<NamedParameter>& parameters) const;

 private:
  const StoredTensor* source_of(const std::string& name) const;

  std::filesystem::path file_;
  SafetensorsReader reader_;
};

/// Writes the config and the weights, whose names lack PEFT's prefix. Throws if `folder` holds a
/// model, which transformers would from then on load with the adapter.
void write_adapter(const std::filesystem::path& folder, const AdapterConfig& config,
                   std::vector<TensorSource> sources);
void write_adapter_config(const std::filesystem::path& folder, const AdapterConfig& config);

/// Before a model is written there: transformers would apply it.
void check_holds_no_adapter(const std::filesystem::path& folder);

}  // namespace rondo
