#include "rondo/core/random.h"

#include <cmath>
#include <numbers>

namespace rondo {
namespace {

// The counter's high half keeps a key's uses apart.
enum Use : std::uint64_t { kBits, kChild, kNormal };

std::uint64_t first_half(const std::array<std::uint32_t, 4>& words) {
  return std::uint64_t{words[1]} << 32 | words[0];
}

// In (0, 1), so that its logarithm is finite.
float open_unit(std::uint32_t word) { return (static_cast<float>(word >> 9) + 0.5F) * 0x1p-23F; }

}  // namespace

std::array<std::uint32_t, 4> philox(std::uint64_t key, std::uint64_t counter_low,
                                    std::uint64_t counter_high) {
  const auto low = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits); };
  const auto high = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits >> 32); };
  std::array words = {low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * words[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + round * 0x9E3779B9U), low(second),
             high(first) ^ words[3] ^ (high(key) + round * 0xBB67AE85U), low(first)};
  }
  return words;
}

RandomKey RandomKey::child(std::uint64_t part) const {
  return RandomKey(first_half(philox(bits_, part, kChild)));
}

RandomKey RandomKey::child(std::string_view part) const {
  RandomKey key = child(part.size());
  for (const unsigned char letter : part) key = key.child(letter);
  return key;
}

std::uint64_t RandomKey::bits(std::uint64_t index) const {
  return first_half(philox(bits_, index, kBits));
}

void RandomKey::normal(std::uint64_t first, std::span<float> out) const {
  std::array<float, 4> group{};
  for (std::uint64_t index = first; index < first + out.size(); ++index) {
    if (index == first || index % 4 == 0) {  // Box and Muller's method, twice
      const auto words = philox(bits_, index / 4, kNormal);
      for (const int pair : {0, 2}) {
        const float radius = std::sqrt(-2 * std::log(open_unit(words[pair])));
        const float angle = 2 * std::numbers::pi_v<float> * open_unit(words[pair + 1]);
        group[pair] = radius * std::cos(angle);
        group[pair + 1] = radius * std::sin(angle);
      }
    }
    out[index - first] = group[index % 4];
  }
}

}  // namespace rondo
