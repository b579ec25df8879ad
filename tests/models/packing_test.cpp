#include "rondo/models/packing.h"

#include <gtest/gtest.h>

#include <random>

#include "rondo/core/error.h"

namespace rondo {
namespace {

using Ints = std::vector<std::int32_t>;

Ints ints_of(const Value& value) {
  const std::span<std::int32_t> elements = value.tensor().elements<std::int32_t>();
  return {elements.begin(), elements.end()};
}

TEST(Packing, RestartsPositionsAndPredictsNothingAcrossRows) {
  const Ints first = {10, 11, 12};
  const Ints second = {20, 21, 22, 23};
  const Ints second_labels = {20, kIgnoredLabel, 7, 8};
  const Batch batch = pack(std::vector<Row>{{first, first}, {second, second_labels}});
  ASSERT_EQ(batch.inputs.size(), 1U);
  EXPECT_EQ(batch.tokens, 7);
  EXPECT_EQ(batch.label_tokens, 4);
  EXPECT_EQ(ints_of(batch.inputs[0]["ids"]), (Ints{10, 11, 12, 20, 21, 22, 23}));
  EXPECT_EQ(ints_of(batch.inputs[0]["positions"]), (Ints{0, 1, 2, 0, 1, 2, 3}));
  EXPECT_EQ(ints_of(batch.inputs[0]["offsets"]), (Ints{0, 3, 7}));
  EXPECT_EQ(batch.inputs[0]["max_length"].integer(), 4);
  EXPECT_EQ(ints_of(batch.labels[0]["rows"]), (Ints{0, 1, 4, 5}));
  EXPECT_EQ(ints_of(batch.labels[0]["targets"]), (Ints{11, 12, 7, 8}));
  EXPECT_EQ(batch.labels[0]["scale"].real(), 0.25);
  EXPECT_THROW(pack(std::vector<Row>{{first, second}}), InputError);
  EXPECT_THROW(pack({}), InputError);
}

TEST(Packing, UsesEveryRowOnceWithinTheSplitAndTheBounds) {
  std::mt19937 random(0);
  const Ints tokens(300, 1);
  for (int round = 0; round < 200; ++round) {
    std::vector<Row> rows(1 + random() % 30);
    for (Row& row : rows) row.labels = row.input_ids = std::span(tokens).first(1 + random() % 300);
    const Split split{static_cast<std::int64_t>(1 + random() % 800),
                      round % 2 * static_cast<int>(1 + random() % 40)};
    BatchBounds bounds;
    bounds.include(rows, split);

    const auto groups = split_rows(rows, split);
    std::vector<int> uses(rows.size());
    std::int64_t largest = 0;
    for (const auto& group : groups) {
      std::int64_t size = 0;
      for (const std::size_t row : group) {
        ++uses[row];
        size += std::ssize(rows[row].input_ids);
      }
      EXPECT_GT(size, 0);
      EXPECT_TRUE(split.pieces > 0 || group.size() == 1 || size <= split.tokens);
      largest = std::max(largest, size);
    }
    EXPECT_EQ(uses, std::vector<int>(rows.size(), 1));
    EXPECT_TRUE(split.pieces == 0 ||
                groups.size() == std::min<std::size_t>(split.pieces, rows.size()));
    EXPECT_EQ(bounds.example().inputs.size(), groups.size());
    EXPECT_EQ(bounds.example().inputs[0]["ids"].tensor().numel(), largest);
  }
}

}  // namespace
}  // namespace rondo
