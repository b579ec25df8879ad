#pragma once

#include <cstdint>

namespace rondo {

/// A token's row for the delta rule has its queries, its keys and then its values. Value head h
/// uses query and key head h / (value / key).
struct DeltaHeads {
  int key = 0;
  int value = 0;
  int key_size = 0;
  int value_size = 0;

  constexpr std::int64_t key_width() const { return std::int64_t{key} * key_size; }
  constexpr std::int64_t value_width() const { return std::int64_t{value} * value_size; }
  constexpr std::int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  constexpr std::int64_t state_size() const { return value_width() * key_size; }
};

}  // namespace rondo
