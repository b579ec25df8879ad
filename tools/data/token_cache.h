#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "rondo/tools/data/data_source.h"

namespace rondo {

struct CacheEntry {
  /// Empty if there is no cache.
  std::filesystem::path folder;
  /// A checksum of all that the tokens depend on. Empty if they are not to be kept.
  std::string name;
};

/// Reads all the files, since a time and a size do not show every change. A pipe has no name, and
/// nor has data that is tokenised in a moment.
CacheEntry cache_entry_of(const std::vector<std::filesystem::path>& files,
                          const DataOptions& options);

/// Marks the entry as used now, and removes those that have long been unused.
void tend_cache(const CacheEntry& entry);

}  // namespace rondo
