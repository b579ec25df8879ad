#include "rondo/models/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include "rondo/core/check.h"

namespace rondo {
namespace {

struct Candidate {
  double weight;
  std::int32_t id;
};

double total_of(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

void keep_nucleus(std::vector<Candidate>& candidates, double top_p) {
  const double total = total_of(candidates);
  // These together weigh less than what is left out, and most of a vocabulary is among them.
  const double negligible = (1 - top_p) * total / static_cast<double>(2 * candidates.size());
  std::erase_if(candidates, [&](const Candidate& one) { return one.weight < negligible; });
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::weight);
  std::size_t count = 1;
  for (double sum = candidates[0].weight; count < candidates.size() && sum < top_p * total; ++count)
    sum += candidates[count].weight;
  candidates.resize(count);
}

}  // namespace

std::int32_t sample(std::span<float> logits, std::span<const std::int32_t> history,
                    const Sampling& sampling, std::uint64_t bits) {
  if (const auto penalty = static_cast<float>(sampling.repetition_penalty); penalty != 1) {
    for (const std::int32_t id : std::set(history.begin(), history.end()))
      logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float x) { return std::isnan(x); }))
    fail<Error>(
        "the logits are not finite. Check the model's weights, or in fp16, try --dtype bf16.");
  if (sampling.temperature == 0) return static_cast<std::int32_t>(best - logits.begin());

  float least = -HUGE_VALF;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    std::vector<float> top(sampling.top_k);
    std::ranges::partial_sort_copy(logits, top, std::greater());
    least = top.back();
  }
  std::vector<Candidate> candidates;
  for (std::int32_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] >= least)
      candidates.push_back({std::exp((logits[id] - *best) / sampling.temperature), id});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  double left = static_cast<double>(bits >> 11) * 0x1p-53 * total_of(candidates);
  for (const Candidate& candidate : candidates) {
    if ((left -= candidate.weight) < 0) return candidate.id;
  }
  return static_cast<std::int32_t>(best - logits.begin());  // rounding left a little over
}

}  // namespace rondo
