#include "rondo/runtime/hosts/shards.h"

#include <algorithm>
#include <set>

#include "rondo/core/numeric.h"
#include "rondo/optim/sweep.h"

namespace rondo {

Shards::Shards(const std::vector<Parameter>& trained, int hosts, bool whole_parameters) {
  std::vector<ParameterBlock*> blocks;
  std::unordered_map<const ParameterBlock*, std::set<std::int64_t>> starts;
  for (const Parameter& parameter : trained) {
    ParameterBlock* block = state_of(parameter).block().get();
    if (!starts.contains(block)) blocks.push_back(block);
    starts[block].insert({0, state_of(parameter).offset()});
  }
  std::vector<std::int64_t> loads(hosts);
  for (ParameterBlock* block : blocks) {
    std::vector<std::int64_t>& cuts = cuts_[block];
    cuts.assign(hosts + 1, block->elements());
    if (whole_parameters) {
      const auto owner = std::ranges::min_element(loads);
      std::fill_n(cuts.begin(), owner - loads.begin() + 1, 0);
      *owner += block->elements();
      continue;
    }
    for (int rank = 0; rank < hosts; ++rank) {
      const std::int64_t even = block->elements() * rank / hosts;
      const std::int64_t start = *std::prev(starts[block].upper_bound(even));
      cuts[rank] = start + (even - start) / kBatch * kBatch;
    }
  }
}

double Shards::largest_share() const {
  std::vector<double> owned;
  double all = 0;
  for (const auto& [block, cuts] : cuts_) {
    owned.resize(cuts.size() - 1);
    for (std::size_t rank = 0; rank < owned.size(); ++rank)
      owned[rank] += static_cast<double>(cuts[rank + 1] - cuts[rank]);
    all += static_cast<double>(block->elements());
  }
  return all > 0 ? std::ranges::max(owned) / all : 0;
}

void Shards::assign(int rank) const {
  for (const auto& [block, cuts] : cuts_) block->own(range_of(*block, rank));
}

Range Shards::range_of(const ParameterBlock& block, int rank) const {
  const std::vector<std::int64_t>& cuts = cuts_.at(const_cast<ParameterBlock*>(&block));
  return {cuts[rank], cuts[rank + 1]};
}

}  // namespace rondo
