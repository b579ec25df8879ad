#pragma once

#include <array>
#include <bit>
#include <string_view>

#include "rondo/core/dtype.h"

// A safetensors file is a 64-bit length, a JSON header of that length, and the tensors' bytes with
// no gaps. The header gives each tensor's "dtype", "shape" and "data_offsets" in those bytes.

namespace rondo::safetensors {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::string_view kWeightsName = "model.safetensors";
constexpr std::string_view kIndexName = "model.safetensors.index.json";
constexpr std::string_view kMetadataKey = "__metadata__";

struct DTypeName {
  DType dtype;
  std::string_view name;
};

constexpr std::array<DTypeName, 9> kDTypeNames = {{{DType::fp32, "F32"},
                                                   {DType::bf16, "BF16"},
                                                   {DType::fp16, "F16"},
                                                   {DType::fp64, "F64"},
                                                   {DType::int8, "I8"},
                                                   {DType::uint8, "U8"},
                                                   {DType::int16, "I16"},
                                                   {DType::int32, "I32"},
                                                   {DType::int64, "I64"}}};

}  // namespace rondo::safetensors
