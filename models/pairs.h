#pragma once

#include <array>

#include "rondo/models/packing.h"

// Direct preference optimisation (arXiv 2305.18290). A pair is one row: the sequence with the
// chosen answer, and then that with the rejected one, whose first label is kSecondSequence. So
// whatever shuffles, shares or splits rows keeps the two together. Its score is the log-probability
// of the first's labels, less that of the second's.

namespace rondo {

/// The second is empty in a row that is no pair.
std::array<Row, 2> halves_of(const Row& pair);

struct PairTerms {
  double beta = 0;
  /// Of each pair in the loss: 1 over those of the whole step.
  double weight = 0;
};

struct PairBatch {
  Batch batch;
  /// The pairs in the order of the scores that the loss reports.
  std::vector<std::size_t> order;
};

/// `references` has each pair's score under the reference model.
PairBatch pack_pairs(std::span<const Row> pairs, std::span<const float> references,
                     const Split& split, PairTerms terms);
/// See BatchBounds::example.
Batch example_of_pairs(const BatchBounds& bounds);

bool has_pairs(const Value& labels);
/// The loss and the scores, as ReportingLoss has them.
Value compare_pairs(const Tensor& hidden, const Tensor& head, const Value& labels);

}  // namespace rondo
