#pragma once

#include <string_view>

#include "rondo/core/tensor.h"
#include "rondo/kernels/head_layout.h"

namespace rondo {

constexpr int kMaxHeadSize = 256;

/// Throws, naming `op`, unless `heads` is possible and `qkv` is [tokens, heads.qkv_width()].
void check_heads(std::string_view op, const Tensor& qkv, Heads heads);

}  // namespace rondo
