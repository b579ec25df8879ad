#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <utility>

#include "rondo/core/error.h"

namespace rondo {

/// Throws E with a formatted message.
template <class E = InputError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

/// "812 B", "1.5 MiB", "24.0 GiB".
std::string format_bytes(std::uint64_t bytes);

}  // namespace rondo

/// Throws InputError unless `condition` holds. A macro, so that a passing check formats nothing.
#define RONDO_CHECK(condition, ...)               \
  do {                                            \
    if (!(condition)) ::rondo::fail(__VA_ARGS__); \
  } while (false)
