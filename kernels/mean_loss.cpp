#include "rondo/kernels/mean_loss.h"

#include "rondo/core/check.h"
#include "rondo/kernels/ops.h"

namespace rondo {
namespace {

// A pipeline hands the loss a map of this key and of the labels.
constexpr const char* kTotalKey = "rondo::MeanLoss's count";

Tensor checked_count(Tensor count) {
  RONDO_CHECK(count.defined() && count.dtype() == DType::fp32 && count.numel() == 1,
              "MeanLoss: count_terms must return one fp32 number, such as the sum of a tensor");
  return count;
}

}  // namespace

MicroBatches with_total_count(const MeanLoss& loss, const MicroBatches& labels) {
  double total = 0;
  for (const Value& piece : labels)
    total += checked_count(loss.count_terms(piece)).elements<float>()[0];
  const Value count = Value::Map{{kTotalKey, total}};
  MicroBatches counted;
  for (const Value& piece : labels) counted.push_back(count.with("labels", piece));
  return counted;
}

Tensor MeanLoss::forward(const Value& output, const Value& labels) const {
  if (labels.is_map() && !labels.map().empty() && labels.map().front().first == kTotalKey)
    return sum_terms(output, labels["labels"]) / labels[kTotalKey].real();
  const Tensor total = sum_terms(output, labels);
  return total / (checked_count(count_terms(labels)) * this_pass::micro_batches());
}

}  // namespace rondo
