#include "rondo/tools/data/batch_order.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rondo {

std::int64_t batches_in(double epochs, std::int64_t per_epoch) {
  // Less a hair, so that 0.1 of 30 batches is 3.
  const double batches = std::ceil(epochs * static_cast<double>(per_epoch) - 1e-9);
  return std::max<std::int64_t>(static_cast<std::int64_t>(batches), 1);
}

BatchOrder::BatchOrder(const Dataset& data, std::int64_t batch_size,
                       std::optional<std::uint64_t> seed)
    : data_(&data), batch_size_(std::min(batch_size, data.rows_in_epoch())), seed_(seed) {
  start_epoch(0);
}

void BatchOrder::start_epoch(std::uint64_t epoch) {
  epoch_ = epoch;
  position_ = 0;
  order_ = data_->epoch(epoch, seed_);
}

std::span<const std::int64_t> BatchOrder::advance() {
  if (position_ == std::ssize(order_)) start_epoch(epoch_ + 1);
  const std::int64_t size = std::min(batch_size_, std::ssize(order_) - position_);
  return std::span(order_).subspan(std::exchange(position_, position_ + size), size);
}

bool BatchOrder::has_labels(std::span<const std::int64_t> batch) const {
  return std::ranges::any_of(batch, [&](std::int64_t row) { return data_->has_labels(row); });
}

std::span<const std::int64_t> BatchOrder::advance_to_labels() {
  while (true) {
    if (const auto batch = advance(); has_labels(batch)) return batch;
  }
}

std::vector<Row> BatchOrder::next() {
  std::vector<Row> rows;
  for (const std::int64_t index : advance_to_labels()) rows.push_back((*data_)[index]);
  return rows;
}

void BatchOrder::skip(std::int64_t batches) {
  for (std::int64_t i = 0; i < batches; ++i) advance_to_labels();
}

std::int64_t BatchOrder::count_batches(double epochs) const {
  const std::int64_t all = batches_in(epochs, (data_->rows_in_epoch() - 1) / batch_size_ + 1);
  std::int64_t count = all;
  if (data_->summary().rows_without_labels > 0) {
    BatchOrder walker(*data_, batch_size_, seed_);
    for (std::int64_t i = 0; i < all; ++i) count -= has_labels(walker.advance()) ? 0 : 1;
  }
  return std::max<std::int64_t>(count, 1);
}

}  // namespace rondo
