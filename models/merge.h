#pragma once

#include <filesystem>
#include <optional>

#include "rondo/models/language_model.h"

namespace rondo {

/// Writes a model folder with the stored adapter folded into `base`, a piece at a time, so `model`
/// need not be loaded. Without a `dtype`, tensors keep theirs, and untouched ones their bits.
void write_merged(LanguageModel& model, const StoredWeights& base, std::optional<DType> dtype,
                  const std::filesystem::path& folder);

}  // namespace rondo
