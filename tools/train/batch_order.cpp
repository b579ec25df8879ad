#include "rondo/tools/train/batch_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rondo/core/random.h"
#include "rondo/models/packing.h"

namespace rondo {
namespace {

bool has_labels(const std::vector<Row>& rows) {
  return std::any_of(rows.begin(), rows.end(),
                     [](const Row& row) { return count_labels(row) > 0; });
}

}  // namespace

// Fisher and Yates' shuffle, spelt out because std::shuffle differs between libraries.
std::vector<std::int64_t> epoch_order(std::int64_t count, std::optional<std::uint64_t> seed,
                                      std::uint64_t epoch) {
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (!seed) return order;
  const RandomKey key = RandomKey(*seed).child("shuffle").child(epoch);
  for (std::size_t i = order.size() - 1; i > 0; --i)
    std::swap(order[i], order[key.bits(i) % (i + 1)]);
  return order;
}

std::int64_t batches_in(double epochs, std::int64_t per_epoch) {
  // Less a hair, so that 0.1 of 30 batches is 3.
  const double batches = std::ceil(epochs * static_cast<double>(per_epoch) - 1e-9);
  return std::max<std::int64_t>(static_cast<std::int64_t>(batches), 1);
}

BatchOrder::BatchOrder(const Dataset& data, std::int64_t batch_size,
                       std::optional<std::uint64_t> seed)
    : data_(&data), batch_size_(std::min(batch_size, data.size())), seed_(seed) {
  start_epoch(0);
}

void BatchOrder::start_epoch(std::uint64_t epoch) {
  epoch_ = epoch;
  position_ = 0;
  order_ = epoch_order(data_->size(), seed_, epoch);
}

std::vector<Row> BatchOrder::advance() {
  if (position_ == data_->size()) start_epoch(epoch_ + 1);
  const std::int64_t end = std::min(position_ + batch_size_, data_->size());
  std::vector<Row> rows;
  for (; position_ < end; ++position_) rows.push_back((*data_)[order_[position_]]);
  return rows;
}

std::vector<Row> BatchOrder::next() {
  while (true) {
    if (std::vector<Row> rows = advance(); has_labels(rows)) return rows;
  }
}

std::int64_t BatchOrder::count_batches(double epochs) const {
  const std::int64_t all = batches_in(epochs, (data_->size() - 1) / batch_size_ + 1);
  std::int64_t count = all;
  if (data_->summary().rows_without_labels > 0) {
    BatchOrder walker(*data_, batch_size_, seed_);
    for (std::int64_t i = 0; i < all; ++i) count -= has_labels(walker.advance()) ? 0 : 1;
  }
  return std::max<std::int64_t>(count, 1);
}

}  // namespace rondo
