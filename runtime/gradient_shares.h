#pragma once

#include "rondo/runtime/call.h"

namespace rondo {

/// After a call has ended: adds the other layers' shares to each block's host gradient, from the
/// last layer to the first, and returns the norm of all the gradients.
double combine_gradient_shares(Call& call);

}  // namespace rondo
