#include "rondo/models/pairs.h"

#include <algorithm>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/blocks.h"

namespace rondo {
namespace {

// `signs` [pairs, labels] turns the labels' losses into the pairs' scores.
Value with_pairs(const Value& labels, const Tensor& signs, const Tensor& references,
                 PairTerms terms) {
  return labels.with("signs", signs)
      .with("references", references)
      .with("beta", terms.beta)
      .with("scale", terms.weight);
}

}  // namespace

std::array<Row, 2> halves_of(const Row& pair) {
  const auto cut = std::ranges::find(pair.labels, kSecondSequence) - pair.labels.begin();
  return {Row{pair.input_ids.first(cut), pair.labels.first(cut)},
          Row{pair.input_ids.subspan(cut), pair.labels.subspan(cut)}};
}

PairBatch pack_pairs(std::span<const Row> pairs, std::span<const float> references,
                     const Split& split, PairTerms terms) {
  PairBatch packed;
  for (const std::vector<std::size_t>& group : split_rows(pairs, split)) {
    std::vector<Row> sequences;
    std::vector<float> own_references;
    for (const std::size_t pair : group) {
      packed.order.push_back(pair);
      own_references.push_back(references[pair]);
      std::ranges::copy_if(halves_of(pairs[pair]), std::back_inserter(sequences),
                           [](const Row& half) { return !half.labels.empty(); });
    }
    const Batch batch = pack(sequences, {.pieces = 1});
    const Tensor signs = Tensor::zeros({std::ssize(group), batch.label_tokens}, DType::fp32);
    float* next = signs.elements<float>().data();
    for (const std::size_t pair : group) {
      if (pair != group.front()) next += batch.label_tokens;  // down a row
      const auto [chosen, rejected] = halves_of(pairs[pair]);
      next =
          std::fill_n(std::fill_n(next, count_labels(chosen), -1.0F), count_labels(rejected), 1.0F);
    }
    packed.batch.inputs.push_back(batch.inputs[0]);
    packed.batch.labels.push_back(
        with_pairs(batch.labels[0], signs, Tensor::from(own_references), terms));
  }
  return packed;
}

Batch example_of_pairs(const BatchBounds& bounds) {
  BatchBounds of_sequences = bounds;
  of_sequences.rows *= 2;
  Batch batch = of_sequences.example();
  const Value labels =
      with_pairs(batch.labels[0], Tensor::zeros({bounds.rows, bounds.label_tokens}, DType::fp32),
                 Tensor::zeros({bounds.rows}, DType::fp32), {});
  batch.labels = MicroBatches(std::vector(batch.labels.size(), labels));
  return batch;
}

bool has_pairs(const Value& labels) { return find_entry(labels, "signs") != nullptr; }

Value compare_pairs(const Tensor& hidden, const Tensor& head, const Value& labels) {
  const Tensor losses =
      linear_row_losses(hidden, head, labels["rows"].tensor(), labels["targets"].tensor());
  const Tensor scores = sum(labels["signs"].tensor() * losses, 1);
  const Tensor margins = (scores - labels["references"].tensor()) * labels["beta"].real();
  return Value::List{sum(log_sigmoid(margins)) * -labels["scale"].real(), detach(scores)};
}

}  // namespace rondo
