#include "rondo/tools/train/share.h"

#include <algorithm>
#include <numeric>

namespace rondo {
namespace {

constexpr std::int32_t kStandInId[] = {0};
constexpr std::int32_t kStandInLabel[] = {kIgnoredLabel};

}  // namespace

// Each row, longest first, goes to the host that would be done with it first.
std::vector<std::size_t> Share::places_in(std::span<const Row> rows) const {
  std::vector<std::size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t row) { return rows[row].input_ids.size(); });
  std::vector<std::int64_t> tokens(devices.size());
  std::vector<std::size_t> own;
  for (const std::size_t row : order) {
    const std::int64_t length = std::ssize(rows[row].input_ids);
    int best = 0;
    for (int other = 1; other < hosts(); ++other) {
      if ((tokens[other] + length) * devices[best] < (tokens[best] + length) * devices[other])
        best = other;
    }
    tokens[best] += length;
    if (best == host) own.push_back(row);
  }
  std::ranges::sort(own);
  return own;
}

std::vector<Row> Share::of(std::span<const Row> rows) const {
  const std::vector<std::size_t> own = places_in(rows);
  if (own.empty()) return {{kStandInId, kStandInLabel}};
  std::vector<Row> share(own.size());
  std::ranges::transform(own, share.begin(), [&](std::size_t row) { return rows[row]; });
  return share;
}

bool is_stand_in(std::span<const Row> rows) { return rows.front().input_ids.data() == kStandInId; }

}  // namespace rondo
