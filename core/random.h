#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace rondo {

/// Names one sequence of random numbers. Any number in it can be computed alone, so nothing depends
/// on which thread or device draws it, or when.
class RandomKey {
 public:
  constexpr RandomKey() = default;
  constexpr explicit RandomKey(std::uint64_t seed) : bits_(seed) {}

  /// An independent key for each `part`: a step, a layer, a parameter's name.
  RandomKey child(std::uint64_t part) const;
  RandomKey child(std::string_view part) const;

  /// 64 random bits for each `index`.
  std::uint64_t bits(std::uint64_t index) const;
  /// Elements `first` and on of a sequence of standard normal numbers.
  void normal(std::uint64_t first, std::span<float> out) const;

  friend bool operator==(RandomKey, RandomKey) = default;

 private:
  std::uint64_t bits_ = 0;
};

/// Philox4x32-10 (Salmon et al., 2011).
std::array<std::uint32_t, 4> philox(std::uint64_t key, std::uint64_t counter_low,
                                    std::uint64_t counter_high);

}  // namespace rondo
