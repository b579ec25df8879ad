#include "rondo/core/dtype.h"

namespace rondo {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
  bool floating;
};

// In the order of the enumerators.
constexpr Traits kTraits[] = {{"fp32", 4, true},   {"bf16", 2, true},   {"fp16", 2, true},
                              {"fp64", 8, true},   {"int8", 1, false},  {"uint8", 1, false},
                              {"int16", 2, false}, {"int32", 4, false}, {"int64", 8, false}};

}  // namespace

std::size_t size_of(DType dtype) { return kTraits[static_cast<int>(dtype)].size; }

bool is_floating(DType dtype) { return kTraits[static_cast<int>(dtype)].floating; }

std::string_view to_string(DType dtype) { return kTraits[static_cast<int>(dtype)].name; }

}  // namespace rondo
