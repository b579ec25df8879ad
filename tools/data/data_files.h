#pragma once

#include <filesystem>
#include <vector>

#include "rondo/core/log.h"

namespace rondo {

/// Which files of a folder are wanted, if their names show that it has several splits.
enum class WantedSplit { train, validation, test };

/// Whether a path that does not exist is to be expanded.
bool is_glob(const std::filesystem::path& path);

/// The file or pipe itself, or what a folder or a glob holds, sorted by name. Never empty.
std::vector<std::filesystem::path> find_data_files(const std::filesystem::path& path,
                                                   WantedSplit split, const Log& log);

/// Whether a folder has files of rows, going by the names of its first few.
bool holds_rows(const std::filesystem::path& folder);

}  // namespace rondo
