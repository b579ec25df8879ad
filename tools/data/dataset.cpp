#include "rondo/tools/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "rondo/core/check.h"
#include "rondo/core/random.h"

namespace rondo {
namespace {

void include(DataSummary& summary, const StoredRow& row) {
  ++summary.rows;
  summary.tokens += row.length;
  summary.label_tokens += row.label_tokens;
  summary.rows_cut += row.is_cut ? 1 : 0;
  summary.rows_without_labels += row.label_tokens == 0 ? 1 : 0;
  summary.longest = std::max<std::int64_t>(summary.longest, row.length);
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

std::vector<bool> choose_held_out(std::int64_t count, double share) {
  constexpr std::uint64_t kEpochOfNoRun = -1;
  RONDO_CHECK(count >= 2, "--eval-fraction needs at least two rows. Leave it out.");
  const std::vector<std::int64_t> order = epoch_order(count, 0, kEpochOfNoRun);
  const std::int64_t wanted = std::llround(share * static_cast<double>(count));
  std::vector<bool> is_held(count);
  for (std::int64_t i = 0; i < std::clamp<std::int64_t>(wanted, 1, count - 1); ++i)
    is_held[order[i]] = true;
  return is_held;
}

std::int64_t Dataset::Part::rows_in_epoch() const {
  return std::max<std::int64_t>(std::llround(weight * static_cast<double>(summary.rows)), 1);
}

Dataset::Dataset(std::vector<Part> parts, std::optional<std::int32_t> end_of_turn_id)
    : parts_(std::move(parts)), end_of_turn_id_(end_of_turn_id) {
  for (Part& part : parts_) {
    const std::span<const StoredRow> entries = part.store->entries();
    part.summary = {};
    for (std::size_t i = 0; i < (part.chosen.empty() ? entries.size() : part.chosen.size()); ++i) {
      const StoredRow& row = entries[part.chosen.empty() ? i : part.chosen[i]];
      include(part.summary, row);
      include(summary_, row);
    }
  }
}

Dataset Dataset::random(std::int64_t rows, std::int64_t length, std::int64_t vocab_size,
                        std::uint64_t seed) {
  const RandomKey key = RandomKey(seed).child("tokens");
  TokenWriter writer;
  std::vector<std::int32_t> ids(length);
  for (std::int64_t drawn = 0; writer.size() < rows; writer.add({ids, ids})) {
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(key.bits(drawn++) % vocab_size);
  }
  return {{{"random tokens", writer.finish({}, {})}}, std::nullopt};
}

std::pair<const TokenStore*, std::int64_t> Dataset::locate(std::int64_t index) const {
  auto part = parts_.begin();
  for (; index >= part->summary.rows; ++part) index -= part->summary.rows;
  return {part->store.get(), part->chosen.empty() ? index : part->chosen[index]};
}

Row Dataset::operator[](std::int64_t index) const {
  const auto [store, place] = locate(index);
  return (*store)[place];
}

bool Dataset::has_labels(std::int64_t index) const {
  const auto [store, place] = locate(index);
  return store->entries()[place].label_tokens > 0;
}

std::string Dataset::checksum() const {
  Checksum checksum;
  for (const Part& part : parts_) {
    checksum.add(fmt::format("{} {}\n", part.store->checksum(), part.rows_in_epoch()));
    checksum.add(part.chosen.data(), std::span(part.chosen).size_bytes());
  }
  return checksum.hex();
}

std::size_t Dataset::bytes_in_memory() const {
  std::size_t bytes = rows_in_epoch() * sizeof(std::int64_t);
  for (const Part& part : parts_)
    bytes += part.store->bytes_in_memory() + std::span(part.chosen).size_bytes();
  return bytes;
}

std::int64_t Dataset::rows_in_epoch() const {
  std::int64_t rows = 0;
  for (const Part& part : parts_) rows += part.rows_in_epoch();
  return rows;
}

std::vector<std::int64_t> Dataset::epoch(std::uint64_t number,
                                         std::optional<std::uint64_t> seed) const {
  constexpr std::uint64_t kEpochOfNoRun = -2;
  std::vector<std::int64_t> order = epoch_order(rows_in_epoch(), seed, number);
  if (std::ranges::all_of(parts_, [](const Part& part) { return part.weight == 1; })) return order;

  std::vector<std::int64_t> rows;
  std::int64_t first = 0;
  for (const Part& part : parts_) {
    const auto size = static_cast<std::uint64_t>(part.summary.rows);
    const auto taken = static_cast<std::uint64_t>(part.rows_in_epoch());
    // Or a fraction of a sorted file would be all of one kind.
    const std::vector<std::int64_t> turns = epoch_order(part.summary.rows, seed, kEpochOfNoRun);
    for (std::uint64_t i = 0; i < taken; ++i)
      rows.push_back(first + turns[(number % size * (taken % size) + i) % size]);
    first += part.summary.rows;
  }
  for (std::int64_t& place : order) place = rows[place];
  return order;
}

Dataset Dataset::hold_out(double share) {
  std::int64_t count = 0;
  for (const Part& part : parts_) {
    for (const StoredRow& row : part.store->entries()) count += row.continues ? 0 : 1;
  }
  const std::vector<bool> is_held = choose_held_out(count, share);
  std::vector<Part> sides[2];
  std::int64_t number = -1;
  for (const Part& part : parts_) {
    Part halves[2] = {{part.name, part.store, part.weight},
                      {"held out of " + part.name, part.store}};
    for (std::int64_t i = 0; i < part.summary.rows; ++i) {
      number += part.store->entries()[i].continues ? 0 : 1;
      halves[is_held[number] ? 1 : 0].chosen.push_back(i);
    }
    for (const int side : {0, 1}) {
      if (!halves[side].chosen.empty()) sides[side].push_back(std::move(halves[side]));
    }
  }
  *this = Dataset(std::move(sides[0]), end_of_turn_id_);
  return {std::move(sides[1]), end_of_turn_id_};
}

}  // namespace rondo
