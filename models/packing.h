#pragma once

#include <vector>

#include "rondo/models/batch.h"

// The parts of `pack`, for sizing a run before it starts.

namespace rondo {

/// A label that does not count either; see pairs.h.
constexpr std::int32_t kSecondSequence = -101;

/// The indices of each micro-batch's rows.
std::vector<std::vector<std::size_t>> split_rows(std::span<const Row> rows, const Split& split);

/// Sizes that none of some batches exceeds.
struct BatchBounds {
  std::int64_t micro_batches = 0;
  // Of one micro-batch:
  std::int64_t rows = 0;
  std::int64_t tokens = 0;
  std::int64_t label_tokens = 0;
  std::int64_t max_length = 0;

  void include(std::span<const Row> batch, const Split& split);
  /// A batch of those sizes, to plan with. Its elements mean nothing.
  Batch example() const;
};

}  // namespace rondo
