#include "rondo/optim/engine.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

constexpr std::int64_t kElementsPerPiece = 65536;
constexpr std::int64_t kLineBytes = 64;
constexpr RandomKey kRoundingKey = RandomKey(0x6D6F6D656E7473);  // "moments"

/// A parameter's place in a loop that runs over several, each from the start of a batch.
struct Job {
  std::int64_t begin;
  std::int64_t end;
  Kernel kernel;
};

void run(const std::vector<Job>& jobs) {
  if (jobs.empty()) return;
  parallel_for(jobs.back().end, kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    auto job = std::partition_point(jobs.begin(), jobs.end(),
                                    [&](const Job& earlier) { return earlier.end <= begin; });
    for (; job != jobs.end() && job->begin < end; ++job) {
      const std::int64_t first = std::max(begin, job->begin);
      job->kernel(first - job->begin, std::min(end, job->end) - first);
    }
  });
}

Slice slice_of(const BlockUpdate& update) {
  ParameterBlock& block = update.block;
  const DType dtype = block.dtype();
  return {.count = block.elements(),
          .dtype = dtype,
          .weights = address_of(update.weights),
          .new_weights = address_of(update.new_weights),
          .low_bits = dtype == DType::bf16 ? address_of<std::int16_t>(block.low_bits()) : nullptr,
          .master = dtype == DType::fp16 ? address_of<float>(block.master()) : nullptr,
          .gradient_dtype = update.gradient.dtype(),
          .gradient = address_of(update.gradient),
          .gradient_scale = update.gradient_scale};
}

std::vector<StateSpec> specs_with_step(const AnyOptions& options, const Parameter& parameter) {
  std::vector<StateSpec> specs = state_specs(options, parameter.shape());
  specs.push_back({"step", {}, DType::int64});
  return specs;
}

bool is_scalar(const StateSpec& spec) { return spec.shape.empty() && !spec.is_moment; }

// The part of it that goes with the weights that this host updates.
Range owned_state(const StateSpec& spec, const Parameter& parameter) {
  const Range owned = owned_part(parameter);
  if (is_scalar(spec) || owned.size() == numel(parameter.shape())) return {0, numel(spec.shape)};
  if (owned.size() == 0) return {};
  const bool has_offsets = spec.dtype == DType::int16;
  return has_offsets ? Range{owned.begin / kBatch, ceil_div(owned.end, kBatch)} : owned;
}

std::vector<StateSpec> owned_specs(const AnyOptions& options, const Parameter& parameter) {
  std::vector<StateSpec> specs = specs_with_step(options, parameter);
  for (StateSpec& spec : specs) {
    const std::int64_t size = owned_state(spec, parameter).size();
    if (size != numel(spec.shape)) spec.shape = {size};
  }
  return specs;
}

std::size_t padded_bytes(const StateSpec& spec) {
  const std::int64_t elements = round_up(numel(spec.shape), spec.is_moment ? kBatch : 1);
  return round_up(elements * static_cast<std::int64_t>(size_of(spec.dtype)), kLineBytes);
}

std::int64_t& steps_in(const std::vector<Tensor>& state) {
  return *address_of<std::int64_t>(state.back());
}

}  // namespace

class OptimizerEngine::PendingUpdate final : public Update {
 public:
  PendingUpdate(std::shared_ptr<OptimizerEngine> optimizer, double lr)
      : optimizer_(std::move(optimizer)), lr_(lr) {
    for (const Entry& entry : optimizer_->entries_)
      trainable_.push_back(entry.parameter.trainable());
  }

  bool knows(const ParameterBlock& block) const override {
    return optimizer_->entries_in_block_.contains(&block);
  }
  std::optional<double> state_bytes_per_weight() const override {
    std::size_t bytes = 0;
    std::int64_t weights = 0;
    for (std::size_t i = 0; i < trainable_.size(); ++i) {
      if (!trainable_[i]) continue;
      const Entry& entry = optimizer_->entries_[i];
      const AnyOptions& options = optimizer_->groups_[entry.group].options;
      if (owned_part(entry.parameter).size() == numel(entry.parameter.shape())) {
        bytes += state_bytes(options, entry.parameter.shape());
      } else {
        bytes += state_bytes(options, {owned_part(entry.parameter).size()});
      }
      weights += numel(entry.parameter.shape());
    }
    if (weights == 0) return std::nullopt;
    return static_cast<double>(bytes) / static_cast<double>(weights);
  }
  void prepare(ParameterBlock& block) override {
    optimizer_->prepare(block, optimizer_->entries_in(block, trainable_));
  }
  void apply(const BlockUpdate& update) override {
    optimizer_->apply(update, optimizer_->entries_in(update.block, trainable_), lr_);
  }

 private:
  std::shared_ptr<OptimizerEngine> optimizer_;
  std::vector<bool> trainable_;
  double lr_;
};

OptimizerEngine::OptimizerEngine(std::vector<AnyGroup> groups, double lr) {
  std::unordered_set<const ParameterState*> seen;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    AnyOptions& options = groups[group].options;
    check(options);
    const double own_lr = *find_number(options, "lr");
    RONDO_CHECK(own_lr == lr || lr > 0,
                "{}: group {} has an lr of its own, which follows the optimizer's in proportion. "
                "So that must start above 0.",
                name_of(options), group);
    groups_.push_back({options, own_lr == lr ? 1 : own_lr / lr});
    for (const Parameter& given : groups[group].parameters) {
      const std::vector<Parameter>& parts = state_of(given).parts;
      for (const Parameter& parameter : parts.empty() ? std::vector{given} : parts) {
        const ParameterState& state = state_of(parameter);
        RONDO_CHECK(seen.insert(&state).second,
                    "{}: a parameter of shape {} is given twice, the second time in group {}. "
                    "Give each once, even if modules share it.",
                    name_of(options), to_string(state.shape), group);
        entries_in_block_[state.block().get()].push_back(entries_.size());
        entries_.push_back({.parameter = parameter, .group = group});
      }
    }
  }
  RONDO_CHECK(!entries_.empty(), "the optimizer's list of parameters is empty");
  for (auto& [block, indices] : entries_in_block_) {
    std::stable_sort(indices.begin(), indices.end(), [&](std::size_t a, std::size_t b) {
      return state_of(entries_[a].parameter).offset() < state_of(entries_[b].parameter).offset();
    });
  }
}

std::shared_ptr<Update> OptimizerEngine::make_update(double lr) {
  return std::make_shared<PendingUpdate>(shared_from_this(), lr);
}

std::vector<OptimizerEngine::Entry*> OptimizerEngine::entries_in(
    const ParameterBlock& block, const std::vector<bool>& trainable) {
  std::vector<Entry*> entries;
  const auto indices = entries_in_block_.find(&block);
  if (indices == entries_in_block_.end()) return entries;
  for (const std::size_t index : indices->second) {
    if (trainable[index]) entries.push_back(&entries_[index]);
  }
  return entries;
}

OptimizerEngine::Entry& OptimizerEngine::entry_of(const Parameter& parameter) {
  const auto indices = entries_in_block_.find(state_of(parameter).block().get());
  if (indices != entries_in_block_.end()) {
    for (const std::size_t index : indices->second) {
      if (entries_[index].parameter == parameter) return entries_[index];
    }
  }
  fail("the optimizer has no such parameter of shape {}. Of a fused parameter, it has the parts.",
       to_string(parameter.shape()));
}

std::vector<NamedState> OptimizerEngine::stored_state(const Parameter& parameter) {
  Entry& entry = entry_of(parameter);
  allocate_state({&entry});
  std::vector<NamedState> state;
  for (const StateSpec& spec : specs_with_step(groups_[entry.group].options, parameter)) {
    state.push_back({spec.name, entry.state[state.size()], spec.shape,
                     owned_state(spec, parameter).begin, is_scalar(spec)});
  }
  return state;
}

Tensor OptimizerEngine::read_state(const Parameter& parameter, std::string_view name) {
  const Entry& entry = entry_of(parameter);
  state_of(parameter).block()->wait_for_update();
  const std::int64_t steps = entry.state.empty() ? 0 : steps_in(entry.state);
  if (name == "step") return Tensor::from(std::vector{static_cast<float>(steps)}, {});

  const AnyOptions& options = groups_[entry.group].options;
  const std::vector<StateSpec> specs = state_specs(options, parameter.shape());
  std::string known = "step";
  int moment = 0;
  for (std::size_t i = 0; i < specs.size(); moment += specs[i++].is_moment ? 1 : 0) {
    if (specs[i].dtype == DType::int16) continue;  // a moment's offsets
    known += ", " + specs[i].name;
    if (specs[i].name != name) continue;
    RONDO_CHECK(steps > 0, "{}: a parameter has no {} before its first step", name_of(options),
                name);
    if (specs[i].dtype == DType::fp32) return copy_on_heap(entry.state[i]);
    const Slice slice = with_moments({.count = numel(parameter.shape())}, entry);
    const Tensor padded = Tensor::zeros({round_up(slice.count, kBatch)}, DType::fp32);
    read_moment(slice, moment, address_of<float>(padded));
    return view(padded, 0, parameter.shape());
  }
  fail("{} keeps no '{}' for a parameter of shape {}. It keeps {}.", name_of(options), name,
       to_string(parameter.shape()), known);
}

// They share pages, so that small parameters waste none.
void OptimizerEngine::allocate_state(const std::vector<Entry*>& entries) const {
  std::vector<std::pair<Entry*, std::vector<StateSpec>>> newcomers;
  std::size_t bytes = 0;
  for (Entry* entry : entries) {
    if (!entry->state.empty()) continue;
    newcomers.emplace_back(entry, owned_specs(groups_[entry->group].options, entry->parameter));
    for (const StateSpec& spec : newcomers.back().second) bytes += padded_bytes(spec);
  }
  if (newcomers.empty()) return;
  const std::shared_ptr<Storage> pages = allocate_host_pages(bytes);
  std::size_t offset = 0;
  for (const auto& [entry, specs] : newcomers) {
    std::vector<Tensor> state;
    for (const StateSpec& spec : specs) {
      state.push_back(TensorParts::make(pages, offset, spec.shape, spec.dtype));
      offset += padded_bytes(spec);
    }
    entry->state = std::move(state);
  }
}

Slice OptimizerEngine::with_moments(Slice slice, const Entry& entry) const {
  const std::vector<StateSpec> specs =
      state_specs(groups_[entry.group].options, entry.parameter.shape());
  for (std::size_t i = 0, moment = 0; i < specs.size(); ++i) {
    if (!specs[i].is_moment) continue;
    const bool is_int8 = specs[i].dtype == DType::int8;
    slice.precision = is_int8                         ? MomentPrecision::int8
                      : specs[i].dtype == DType::bf16 ? MomentPrecision::bf16
                                                      : MomentPrecision::fp32;
    slice.moments[moment++] = {address_of(entry.state[i]),
                               is_int8 ? address_of<std::int16_t>(entry.state[i + 1]) : nullptr};
  }
  slice.rounding = kRoundingKey.child(&entry - entries_.data()).child(steps_in(entry.state));
  slice.first_batch = owned_part(entry.parameter).begin / kBatch;
  return slice;
}

void OptimizerEngine::prepare(ParameterBlock& block, const std::vector<Entry*>& entries) const {
  if (!entries.empty()) prepare_masters(block);
  allocate_state(entries);
}

void OptimizerEngine::apply(const BlockUpdate& update, const std::vector<Entry*>& entries,
                            double lr) const {
  ParameterBlock& block = update.block;
  if (entries.empty()) return update.keep(0, block.elements());
  prepare(block, entries);

  const Slice whole = slice_of(update);
  std::vector<Job> jobs;
  for (const Entry* entry : entries) {
    const Range owned = owned_part(entry->parameter).moved_by(state_of(entry->parameter).offset());
    const Slice slice = with_moments(part_of(whole, owned.begin, owned.size()), *entry);
    if (slice.count == 0) continue;
    const Group& group = groups_[entry->group];
    const std::int64_t begin = jobs.empty() ? 0 : round_up(jobs.back().end, kBatch);
    jobs.push_back(
        {begin, begin + slice.count,
         begin_step(group.options, {steps_in(entry->state) + 1, lr * group.lr_ratio,
                                    entry->parameter, update.weights, slice, entry->state})});
  }

  std::int64_t done = 0;
  for (const Entry* entry : entries) {
    const ParameterState& state = state_of(entry->parameter);
    ensure_master(entry->parameter, update.weights);
    update.keep(done, state.offset());
    done = std::max(done, state.offset() + numel(state.shape));
    ++steps_in(entry->state);
  }
  update.keep(done, block.elements());
  run(jobs);
}

}  // namespace rondo
