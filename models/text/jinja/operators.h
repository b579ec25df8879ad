#pragma once

#include <string_view>

#include "rondo/models/text/jinja/value.h"

// Python's operators. Integers have 64 bits, and overflow is an error.
namespace rondo::jinja {

/// One of + - * / // % ** ~.
Value apply_operator(std::string_view op, const Value& a, const Value& b);
/// One of == != < <= > >= in, or "not in".
bool compare(std::string_view op, const Value& a, const Value& b);
bool less(const Value& a, const Value& b);

/// `value[key]`, which is undefined if there is no such item.
Value get_item(const Value& value, const Value& key);
/// `value[start:stop:step]`; any of the three may be none.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

/// Adds or replaces an entry.
void set_entry(Entries& entries, const Value& key, const Value& value);

}  // namespace rondo::jinja
