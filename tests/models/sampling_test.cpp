#include "rondo/models/sampling.h"

#include <gmock/gmock.h>

#include <cmath>

#include "rondo/core/error.h"

namespace rondo {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

// How often each token comes, for draws that are spread evenly.
std::vector<double> shares_of(const Sampling& sampling) {
  constexpr std::uint64_t kDraws = 4096;
  std::vector<double> shares(5);
  for (std::uint64_t draw = 0; draw < kDraws; ++draw) {
    std::vector logits = {std::log(0.1F), std::log(0.5F), std::log(0.1F), -HUGE_VALF,
                          std::log(0.3F)};
    shares.at(sample(logits, {}, sampling, draw * (UINT64_MAX / kDraws))) += 1.0 / kDraws;
  }
  return shares;
}

TEST(Sampling, FollowsTheProbabilitiesThatAreLeft) {
  const std::pair<Sampling, std::vector<double>> cases[] = {
      {{}, {0, 1, 0, 0, 0}},
      {{.temperature = 1}, {0.1, 0.5, 0.1, 0, 0.3}},
      {{.temperature = 0.5}, {1 / 36.0, 25 / 36.0, 1 / 36.0, 0, 9 / 36.0}},
      {{.temperature = 1e-300}, {0, 1, 0, 0, 0}},
      {{.temperature = 1, .top_k = 2}, {0, 0.625, 0, 0, 0.375}},
      {{.temperature = 1, .top_k = 3}, {0.1, 0.5, 0.1, 0, 0.3}},  // a tie
      {{.temperature = 1, .top_p = 0.6}, {0, 0.625, 0, 0, 0.375}},
      {{.temperature = 1, .top_p = 1e-9}, {0, 1, 0, 0, 0}},
      // Of what top-k has left, the first alone is enough.
      {{.temperature = 1, .top_k = 2, .top_p = 0.6}, {0, 1, 0, 0, 0}}};
  for (const auto& [sampling, expected] : cases)
    EXPECT_THAT(shares_of(sampling), Pointwise(DoubleNear(1e-3), expected));
}

TEST(Sampling, RefusesLogitsThatAreNoNumbers) {
  for (const float bad : {NAN, HUGE_VALF}) {
    std::vector<float> logits = {1, bad, 2};
    EXPECT_THROW(sample(logits, {}, {}, 0), Error);
  }
}

}  // namespace
}  // namespace rondo
