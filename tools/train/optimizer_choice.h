#pragma once

#include "rondo/optim/options.h"
#include "rondo/tools/train/trainer.h"

namespace rondo {

/// The run's optimizer, with every default filled in. Its `lr` is the peak rate, and its weight
/// decay is that of matrices. Throws InputError.
AnyOptions choose_optimizer(const TrainOptions& options);

/// 0 if it has none.
double weight_decay_of(AnyOptions optimizer);

/// All but the rate and the weight decay. They point into `optimizer`.
std::vector<Field> other_options_of(AnyOptions& optimizer);

/// What a parameter of that shape adds to a checkpoint.
std::uint64_t checkpoint_bytes(const Shape& shape, DType dtype, const AnyOptions& optimizer,
                               UpdateMode update);

}  // namespace rondo
