#pragma once

#include <string_view>

#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

/// A filter, a test or a method.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

/// These throw an InputError that names what is not supported.
Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);

/// The Python method of that name for a string, list or dict; or null.
Builtin find_method(const Value& subject, std::string_view name);

}  // namespace rondo::jinja
