#pragma once

#include <cstdint>

namespace rondo {

/// How a row of `qkv` is laid out: `query` heads, then `key_value` heads of keys and of values.
struct Heads {
  int query = 0;
  int key_value = 0;
  /// Elements in a head: at most 256.
  int size = 0;

  constexpr std::int64_t qkv_width() const { return std::int64_t{query + 2 * key_value} * size; }
};

}  // namespace rondo
