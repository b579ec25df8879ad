#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "rondo/optim/rules.h"
#include "rondo/optim/update.h"

// What all the built-in optimizers share. One of them is its options (options.cpp), its state and
// coefficients (rules.cpp) and its formula (formulas-inl.h).

namespace rondo {

struct AnyGroup {
  std::vector<Parameter> parameters;
  AnyOptions options;
};

struct NamedState {
  std::string name;
  Tensor tensor;
  /// With several hosts, the tensor may be only the elements from `first` on of so large a one.
  Shape whole_shape = {};
  std::int64_t first = 0;
  /// Every host needs all of it.
  bool is_scalar = false;
};

/// Keeps the parameters' state, and spreads each update over the threads. Create with make_shared.
class OptimizerEngine : public std::enable_shared_from_this<OptimizerEngine> {
 public:
  /// A group's rate stays in the ratio of its options' `lr` to this one.
  OptimizerEngine(std::vector<AnyGroup> groups, double lr);

  std::shared_ptr<Update> make_update(double lr);

  /// All of a parameter's state as it is stored, not a copy, with the int64 "step" last. It is
  /// allocated if need be, and all zeros mean that there has been no step. No update may be under
  /// way.
  std::vector<NamedState> stored_state(const Parameter& parameter);
  /// See BuiltInOptimizer::state.
  Tensor read_state(const Parameter& parameter, std::string_view name);

 private:
  class PendingUpdate;
  struct Group {
    AnyOptions options;
    double lr_ratio;
  };
  /// Only the thread that applies updates touches `state`, while there are any.
  struct Entry {
    Parameter parameter;
    std::size_t group = 0;
    /// As `state_specs` lists it, and then the count of steps. Empty until it is first needed.
    std::vector<Tensor> state;
  };

  Entry& entry_of(const Parameter& parameter);
  /// Those in `block` that are `trainable`, in the block's order.
  std::vector<Entry*> entries_in(const ParameterBlock& block, const std::vector<bool>& trainable);
  void allocate_state(const std::vector<Entry*>& entries) const;
  Slice with_moments(Slice slice, const Entry& entry) const;
  void prepare(ParameterBlock& block, const std::vector<Entry*>& entries) const;
  void apply(const BlockUpdate& update, const std::vector<Entry*>& entries, double lr) const;

  std::vector<Group> groups_;
  std::vector<Entry> entries_;
  std::unordered_map<const ParameterBlock*, std::vector<std::size_t>> entries_in_block_;
};

/// An optimizer that is chosen at run time. Its groups may be of different kinds.
class AnyOptimizer final : public Optimizer {
 public:
  AnyOptimizer(std::vector<AnyGroup> groups, double lr)
      : Optimizer(lr), engine_(std::make_shared<OptimizerEngine>(std::move(groups), lr)) {}

  OptimizerEngine& engine() const { return *engine_; }

 private:
  std::shared_ptr<Update> make_update() override { return engine_->make_update(lr()); }

  std::shared_ptr<OptimizerEngine> engine_;
};

}  // namespace rondo
