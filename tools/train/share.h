#pragma once

#include <vector>

#include "rondo/models/batch.h"

namespace rondo {

/// One host's part of every batch. Each host reads the whole batch, so none has to ask the others.
struct Share {
  int host = 0;
  /// Of each host. They get tokens in proportion.
  std::vector<int> devices = {1};

  int hosts() const { return static_cast<int>(devices.size()); }
  /// Of its rows, in rising order.
  std::vector<std::size_t> places_in(std::span<const Row> rows) const;
  /// In their order. A host that gets none has a stand-in, whose gradient is 0.
  std::vector<Row> of(std::span<const Row> rows) const;
};

bool is_stand_in(std::span<const Row> rows);

}  // namespace rondo
