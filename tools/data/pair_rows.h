#pragma once

#include <array>

#include "rondo/core/json.h"
#include "rondo/tools/data/fields.h"

namespace rondo {

/// A row with `chosen` and `rejected` as two ordinary rows, in each of which only that answer has
/// labels. Their fields have their plain names.
std::array<Json, 2> split_pair(const Json& row, const Columns& columns, FieldSet& renamed);

}  // namespace rondo
