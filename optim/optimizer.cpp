#include "rondo/optim/optimizer.h"

#include <cmath>

#include "rondo/core/check.h"
#include "rondo/optim/update.h"

namespace rondo {

void Optimizer::set_lr(double lr) {
  RONDO_CHECK(std::isfinite(lr) && lr >= 0, "the learning rate must be 0 or more, not {}", lr);
  lr_ = lr;
}

std::shared_ptr<Update> next_update(Optimizer& optimizer) { return optimizer.make_update(); }

}  // namespace rondo
