#pragma once

#include "rondo/core/module.h"

namespace rondo {

/// A loss that may also hand the caller some figures of each micro-batch; see Call::Results.
class ReportingLoss : public Loss {
 public:
  /// The loss, or a list of it and an fp32 tensor.
  virtual Value report(const Value& output, const Value& labels) const = 0;

  Tensor forward(const Value& output, const Value& labels) const final {
    const Value result = report(output, labels);
    return (result.is_tensor() ? result : result.list().front()).tensor();
  }
};

}  // namespace rondo
