#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rondo/tools/data/dataset.h"

namespace rondo {

/// Rounded up, and at least 1.
std::int64_t batches_in(double epochs, std::int64_t per_epoch);

/// A data set's rows in batches, epoch after epoch. An epoch's last batch may be short. A batch
/// with no label token is passed over, since it has no loss. The data must have a label token.
class BatchOrder {
 public:
  /// Without a seed, every epoch is in file order.
  BatchOrder(const Dataset& data, std::int64_t batch_size, std::optional<std::uint64_t> seed);

  std::vector<Row> next();
  /// As that many calls of `next` would, without reading any token.
  void skip(std::int64_t batches);
  /// How many batches there are from the start, in so many epochs. At least 1.
  std::int64_t count_batches(double epochs) const;

 private:
  void start_epoch(std::uint64_t epoch);
  /// The next batch, with labels or without. Valid until the next call.
  std::span<const std::int64_t> advance();
  std::span<const std::int64_t> advance_to_labels();
  bool has_labels(std::span<const std::int64_t> batch) const;

  const Dataset* data_;
  std::int64_t batch_size_;
  std::optional<std::uint64_t> seed_;
  std::uint64_t epoch_ = 0;
  std::vector<std::int64_t> order_;
  std::int64_t position_ = 0;
};

}  // namespace rondo
