#pragma once

#include "rondo/core/module.h"

namespace rondo {

/// A loss that is the mean of its terms over a pipeline's whole call, however unevenly the
/// micro-batches share them. Only where that count is not known beforehand is it the mean of the
/// micro-batches' means: if the labels are another call's Outputs, or another loss calls it.
class MeanLoss : public Loss {
 public:
  Tensor forward(const Value& output, const Value& labels) const final;

 protected:
  /// Each is one fp32 number, for one micro-batch. Counting can use ops, but no parameter.
  virtual Tensor sum_terms(const Value& output, const Value& labels) const = 0;
  virtual Tensor count_terms(const Value& labels) const = 0;

 private:
  friend MicroBatches with_total_count(const MeanLoss& loss, const MicroBatches& labels);
};

}  // namespace rondo
