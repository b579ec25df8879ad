#include "rondo/optim/elementwise.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

constexpr std::int64_t kElementsPerPiece = 65536;

/// While it lives, this thread takes numbers below 2^-126 for zero. The moments of a weight that
/// gets no gradient decay into that range and stick there, and many x86 processors need a hundred
/// cycles for each operation on such a number.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 1U << 15;
  static constexpr unsigned kFlushOperands = 1U << 6;

  unsigned saved_ = _mm_getcsr();
#endif
};

/// A parameter's place in a loop that runs over several, end to end.
struct Job {
  std::int64_t begin;
  Slice slice;
  SliceKernel kernel;

  std::int64_t end() const { return begin + slice.count; }
};

Slice part_of(Slice slice, std::int64_t first, std::int64_t count) {
  slice.count = count;
  slice.weights = element_at(slice.weights, slice.dtype, first);
  slice.gradient = element_at(slice.gradient, slice.dtype, first);
  if (slice.low_bits != nullptr) slice.low_bits += first;
  for (float*& moment : slice.moments) {
    if (moment != nullptr) moment += first;
  }
  return slice;
}

void run(const std::vector<Job>& jobs) {
  parallel_for(jobs.back().end(), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    [[maybe_unused]] const FlushDenormals flush;
    auto job = std::partition_point(jobs.begin(), jobs.end(),
                                    [&](const Job& earlier) { return earlier.end() <= begin; });
    for (; job != jobs.end() && job->begin < end; ++job) {
      const std::int64_t first = std::max(begin, job->begin);
      job->kernel(part_of(job->slice, first - job->begin, std::min(end, job->end()) - first));
    }
  });
}

}  // namespace

class ElementwiseOptimizer::PendingUpdate final : public Update {
 public:
  PendingUpdate(std::shared_ptr<ElementwiseOptimizer> optimizer, double lr)
      : optimizer_(std::move(optimizer)), trainable_(optimizer_->find_trainable()), lr_(lr) {}

  void apply(ParameterBlock& block, float gradient_scale) override {
    optimizer_->apply(block, trainable_, lr_, gradient_scale);
  }

 private:
  std::shared_ptr<ElementwiseOptimizer> optimizer_;
  std::vector<bool> trainable_;
  double lr_;
};

ElementwiseOptimizer::ElementwiseOptimizer(const std::vector<std::vector<Parameter>>& groups,
                                           UpdateRule rule)
    : rule_(std::move(rule)) {
  std::unordered_set<const ParameterState*> seen;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const Parameter& given : groups[group]) {
      const std::vector<Parameter>& parts = state_of(given).parts;
      for (const Parameter& parameter : parts.empty() ? std::vector{given} : parts) {
        const ParameterState& state = state_of(parameter);
        RONDO_CHECK(seen.insert(&state).second,
                    "{}: a parameter of shape {} is given twice, the second time in group {}. "
                    "Give each once, even if modules share it.",
                    rule_.name, to_string(state.shape), group);
        entries_in_block_[state.block().get()].push_back(entries_.size());
        entries_.push_back({.parameter = parameter, .group = group});
      }
    }
  }
  RONDO_CHECK(!entries_.empty(), "{}: the list of parameters is empty", rule_.name);
  find_trainable();
}

std::vector<bool> ElementwiseOptimizer::find_trainable() const {
  std::vector<bool> trainable;
  trainable.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const ParameterState& state = state_of(entry.parameter);
    RONDO_CHECK(!state.trainable || state.block()->dtype() != DType::fp16,
                "{} cannot train fp16 parameters, whose gradients need loss scaling. Use bf16 or "
                "fp32.",
                rule_.name);
    trainable.push_back(state.trainable);
  }
  return trainable;
}

std::shared_ptr<Update> ElementwiseOptimizer::make_update(double lr) {
  return std::make_shared<PendingUpdate>(shared_from_this(), lr);
}

// They share pages, so that small parameters waste none.
void ElementwiseOptimizer::allocate_moments(const std::vector<Entry*>& entries) const {
  for (int moment = 0; moment < rule_.moments; ++moment) {
    std::int64_t elements = 0;
    for (const Entry* entry : entries) elements += numel(entry->parameter.shape());
    const Tensor pages = allocate_page_tensor(elements, DType::fp32);
    std::int64_t first = 0;
    for (Entry* entry : entries) {
      entry->moments[moment] = view(pages, first, entry->parameter.shape());
      first += numel(entry->parameter.shape());
    }
  }
}

void ElementwiseOptimizer::apply(ParameterBlock& block, const std::vector<bool>& trainable,
                                 double lr, float gradient_scale) {
  const auto indices = entries_in_block_.find(&block);
  if (indices == entries_in_block_.end()) return;
  std::vector<Entry*> entries;
  std::vector<Entry*> newcomers;
  for (const std::size_t index : indices->second) {
    if (!trainable[index]) continue;
    entries.push_back(&entries_[index]);
    if (entries_[index].steps == 0) newcomers.push_back(&entries_[index]);
  }
  if (entries.empty()) return;
  if (!newcomers.empty()) allocate_moments(newcomers);

  const bool is_split = block.dtype() == DType::bf16;
  const Slice whole{.count = block.elements(),
                    .dtype = block.dtype(),
                    .weights = address_of(block.weights()),
                    .low_bits = is_split ? address_of<std::int16_t>(block.low_bits()) : nullptr,
                    .gradient = address_of(block.gradient()),
                    .gradient_scale = gradient_scale};
  std::vector<Job> jobs;
  for (Entry* entry : entries) {
    const ParameterState& state = state_of(entry->parameter);
    Slice slice = part_of(whole, state.offset(), numel(state.shape));
    for (int i = 0; i < rule_.moments; ++i) slice.moments[i] = address_of<float>(entry->moments[i]);
    jobs.push_back({jobs.empty() ? 0 : jobs.back().end(), slice,
                    rule_.kernel_for({entry->group, ++entry->steps, lr})});
  }
  run(jobs);
}

}  // namespace rondo
