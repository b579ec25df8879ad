#pragma once

#include "rondo/tools/data/data_source.h"
#include "rondo/tools/data/dataset.h"

namespace rondo {

/// Reads any format and shape in docs/data.md, or takes its tokens from the cache. The first bad
/// row is an InputError, unless they are skipped. Rows with no label tokens are kept and warned
/// of, even if all are so.
Dataset read_dataset(const DataSource& source, const DataOptions& options, const Log& log);
Dataset read_dataset(const std::filesystem::path& file, const DataOptions& options, const Log& log);

}  // namespace rondo
