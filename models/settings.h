#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "rondo/core/json.h"

namespace rondo {

/// Typed access to an object of a config file. A null counts as absent. Every error names the file
/// and the key.
class Settings {
 public:
  /// `origin` goes before each key in messages, as in "model/config.json: ". The object must
  /// outlive this.
  Settings(const Json& object, std::string origin) : object_(object), origin_(std::move(origin)) {}

  /// Null if absent.
  const Json* find(std::string_view key) const;
  /// Absent, or an object.
  Settings section(std::string_view key) const;
  const Json& json() const { return object_; }

  // Without a fallback, the key must be there.
  /// From 1 to 2^30.
  std::int64_t count(std::string_view key, std::optional<std::int64_t> fallback = {}) const;
  /// Finite, and not negative.
  double number(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;

  /// Throws: the key's value is wrong, as `problem` says.
  [[noreturn]] void refuse(std::string_view key, std::string_view problem) const;

 private:
  const Json& object_;
  std::string origin_;
};

}  // namespace rondo
