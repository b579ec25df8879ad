#pragma once

#include "rondo/core/parameter_block.h"

// Whatever devices compute in, a parameter has fp32 master weights, which the optimizer updates:
//
//   fp32   the weights themselves
//   bf16   the weights joined with the block's `low_bits()`; see SplitFloat
//   fp16   the block's `master()`, whose rounding the weights are. A parameter's pages there stay
//          untouched, and so cost nothing, until it is updated, or is given wider values while it
//          is trainable. Until then `has_master` is false and its weights are their own master.

namespace rondo {

/// Writes `count` master weights from `first` on, given in a compute dtype, to a parameter that is
/// not fused. Threads may write different elements at once. The caller writes all of them, and then
/// sets `has_values`.
void write_weights(const Parameter& parameter, std::int64_t first, std::int64_t count,
                   const void* from, DType dtype);
/// The reverse, for any parameter; waits for any update that is under way.
void read_weights(const Parameter& parameter, std::int64_t first, std::int64_t count, void* to,
                  DType dtype);

using WeightReader = std::function<decltype(read_weights)>;

/// Those of its elements that have masters on this host; see ParameterBlock::owned.
Range owned_part(const Parameter& parameter);

// For updates, which say which array holds the block's `weights`. These never wait.

void load_masters(const Parameter& parameter, const Tensor& weights, std::int64_t first,
                  std::int64_t count, void* to, DType dtype);
void store_masters(const Parameter& parameter, const Tensor& weights, std::int64_t first,
                   std::int64_t count, const void* from, DType dtype);
/// Gives an fp16 parameter a master, unless it has one.
void ensure_master(const Parameter& parameter, const Tensor& weights);

}  // namespace rondo
