#include "rondo/models/packing.h"

#include <algorithm>
#include <numeric>
#include <queue>

#include "rondo/core/check.h"

namespace rondo {
namespace {

using Ints = std::vector<std::int32_t>;
using Groups = std::vector<std::vector<std::size_t>>;

struct MicroBatch {
  Ints ids;
  Ints positions;
  Ints offsets = {0};
  std::int64_t max_length = 0;
  Ints label_rows;  // the positions that predict a label
  Ints targets;

  void append(const Row& row) {
    const auto length = static_cast<std::int32_t>(row.input_ids.size());
    for (std::int32_t i = 0; i < length; ++i) {
      positions.push_back(i);
      if (i + 1 == length || row.labels[i + 1] == kIgnoredLabel) continue;
      label_rows.push_back(offsets.back() + i);
      targets.push_back(row.labels[i + 1]);
    }
    ids.insert(ids.end(), row.input_ids.begin(), row.input_ids.end());
    offsets.push_back(offsets.back() + length);
    max_length = std::max<std::int64_t>(max_length, length);
  }

  void add_to(Batch& batch, std::int64_t step_label_tokens) const {
    batch.inputs.push_back(Value::Map{{"ids", Tensor::from(ids)},
                                      {"positions", Tensor::from(positions)},
                                      {"offsets", Tensor::from(offsets)},
                                      {"max_length", max_length}});
    batch.labels.push_back(Value::Map{
        {"rows", Tensor::from(label_rows)},
        {"targets", Tensor::from(targets)},
        {"scale", 1.0 / static_cast<double>(std::max<std::int64_t>(step_label_tokens, 1))}});
  }
};

// Each row, longest first, goes to the emptiest group. Empty if rows that share a group would
// exceed `budget`.
Groups deal(std::span<const Row> rows, std::span<const std::size_t> longest_first,
            std::size_t count, std::int64_t budget) {
  using Load = std::pair<std::int64_t, std::size_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (std::size_t group = 0; group < count; ++group) loads.emplace(0, group);
  Groups groups(count);
  for (const std::size_t row : longest_first) {
    const auto [tokens, group] = loads.top();
    const std::int64_t total = tokens + std::ssize(rows[row].input_ids);
    if (tokens > 0 && total > budget) return {};
    groups[group].push_back(row);
    loads.pop();
    loads.emplace(total, group);
  }
  for (auto& group : groups) std::sort(group.begin(), group.end());
  return groups;
}

}  // namespace

std::int64_t count_labels(const Row& row) {
  if (row.labels.empty()) return 0;
  return std::count_if(row.labels.begin() + 1, row.labels.end(), [](std::int32_t label) {
    return label != kIgnoredLabel && label != kSecondSequence;
  });
}

Groups split_rows(std::span<const Row> rows, const Split& split) {
  RONDO_CHECK(!rows.empty(), "pack: there are no rows");
  RONDO_CHECK(split.pieces > 0 || (split.pieces == 0 && split.tokens > 0),
              "pack: the split must be above 0");
  std::int64_t tokens = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    RONDO_CHECK(!rows[i].input_ids.empty() && rows[i].input_ids.size() == rows[i].labels.size(),
                "pack: row {} has {} ids and {} labels; expected as many, and some", i,
                rows[i].input_ids.size(), rows[i].labels.size());
    tokens += std::min(std::ssize(rows[i].input_ids), split.tokens);
  }
  std::vector<std::size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return rows[a].input_ids.size() > rows[b].input_ids.size();
  });
  if (split.pieces > 0)
    return deal(rows, order, std::min<std::size_t>(split.pieces, rows.size()), INT64_MAX);
  for (std::size_t count = (tokens - 1) / split.tokens + 1;; ++count) {
    if (Groups groups = deal(rows, order, count, split.tokens); !groups.empty()) return groups;
  }
}

Batch pack(std::span<const Row> rows, const Split& split,
           std::optional<std::int64_t> step_label_tokens) {
  const Groups groups = split_rows(rows, split);
  Batch batch;
  for (const Row& row : rows) {
    batch.tokens += std::ssize(row.input_ids);
    batch.label_tokens += count_labels(row);
  }
  RONDO_CHECK(batch.tokens <= INT32_MAX, "pack: {} tokens are too many for one batch",
              batch.tokens);
  const std::int64_t divisor = step_label_tokens.value_or(batch.label_tokens);
  RONDO_CHECK(divisor >= batch.label_tokens,
              "pack: the step is said to have {} label tokens, but these rows alone have {}",
              divisor, batch.label_tokens);
  for (const auto& group : groups) {
    MicroBatch micro_batch;
    for (const std::size_t row : group) micro_batch.append(rows[row]);
    micro_batch.add_to(batch, divisor);
  }
  return batch;
}

void BatchBounds::include(std::span<const Row> batch, const Split& split) {
  const Groups groups = split_rows(batch, split);
  micro_batches = std::max(micro_batches, std::ssize(groups));
  for (const auto& group : groups) {
    std::int64_t group_tokens = 0;
    std::int64_t group_labels = 0;
    for (const std::size_t row : group) {
      group_tokens += std::ssize(batch[row].input_ids);
      group_labels += count_labels(batch[row]);
      max_length = std::max(max_length, std::ssize(batch[row].input_ids));
    }
    rows = std::max(rows, std::ssize(group));
    tokens = std::max(tokens, group_tokens);
    label_tokens = std::max(label_tokens, group_labels);
  }
}

Batch BatchBounds::example() const {
  Batch batch;
  MicroBatch{Ints(tokens), Ints(tokens),       Ints(rows + 1),
             max_length,   Ints(label_tokens), Ints(label_tokens)}
      .add_to(batch, label_tokens);
  for (std::int64_t i = 1; i < micro_batches; ++i) {
    batch.inputs.push_back(batch.inputs[0]);
    batch.labels.push_back(batch.labels[0]);
  }
  return batch;
}

}  // namespace rondo
