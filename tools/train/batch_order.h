#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rondo/tools/train/dataset.h"

namespace rondo {

/// The numbers below `count`, which is at least 1. With a seed, they are shuffled anew each epoch.
std::vector<std::int64_t> epoch_order(std::int64_t count, std::optional<std::uint64_t> seed,
                                      std::uint64_t epoch);
/// Rounded up, and at least 1.
std::int64_t batches_in(double epochs, std::int64_t per_epoch);

/// A data set's rows in batches, epoch after epoch. An epoch's last batch may be short. A batch
/// with no label token is passed over, since it has no loss. The data must have a label token.
class BatchOrder {
 public:
  /// Without a seed, every epoch is in file order.
  BatchOrder(const Dataset& data, std::int64_t batch_size, std::optional<std::uint64_t> seed);

  std::vector<Row> next();
  /// How many batches there are from the start, in so many epochs. At least 1.
  std::int64_t count_batches(double epochs) const;

 private:
  void start_epoch(std::uint64_t epoch);
  /// The next batch, with labels or without.
  std::vector<Row> advance();

  const Dataset* data_;
  std::int64_t batch_size_;
  std::optional<std::uint64_t> seed_;
  std::uint64_t epoch_ = 0;
  std::vector<std::int64_t> order_;
  std::int64_t position_ = 0;
};

}  // namespace rondo
