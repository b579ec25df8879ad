#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "rondo/core/buffer.h"
#include "rondo/core/parameter.h"
#include "rondo/core/this_pass.h"
#include "rondo/core/value.h"

namespace rondo {

/// Named parameters, buffers and submodules, declared in the constructor. Building one allocates no
/// weights.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  /// For handing a new module to its owner.
  Module(Module&& other) noexcept
      : entries_(std::move(other.entries_)), may_train_(other.may_train_.load()) {}
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// With dotted names, as in PyTorch. A shared parameter appears once, under its first name.
  std::vector<NamedParameter> named_parameters() const;
  std::vector<Parameter> parameters() const;
  std::vector<NamedBuffer> named_buffers() const;
  /// Without `remove_duplicate`, what is shared appears under each of its names.
  std::vector<NamedParameter> named_parameters(bool remove_duplicate) const;
  std::vector<NamedBuffer> named_buffers(bool remove_duplicate) const;

  /// `eval` makes this module and those in it act as in evaluation even in a call that trains, and
  /// `train` undoes that. A change first waits for the queued calls that use the module's
  /// parameters or buffers. If it has neither, synchronize its pipelines yourself.
  void train(bool mode = true) const;
  void eval() const { train(false); }

 protected:
  /// Inside `forward`: whether the call trains, and `eval` is not in force.
  bool is_training() const { return may_train_ && this_pass::is_training(); }

  Parameter add_parameter(std::string name, Shape shape, Initializer initializer);
  /// Adds each part under its own name, and returns them joined along the first dimension, so that
  /// one product can use them all.
  Parameter add_fused_parameter(const std::vector<std::pair<std::string, Shape>>& parts,
                                Initializer initializer);
  /// Lets this module use another's parameter too.
  Parameter share_parameter(std::string name, Parameter parameter);

  /// Copies `initial`, a host tensor of any dtype.
  Buffer add_buffer(std::string name, const Tensor& initial);

  /// An empty name adds no prefix to the module's parameters.
  template <class M>
  std::shared_ptr<M> add_module(std::string name, std::shared_ptr<M> module) {
    entries_.push_back({std::move(name), {}, module});
    return module;
  }
  /// Takes the module itself: `const nn::Linear& fc_ = add_module("fc", nn::Linear(8, 2));`
  template <std::derived_from<Module> M>
  const M& add_module(std::string name, M module) {
    return *add_module(std::move(name), std::make_shared<M>(std::move(module)));
  }

 private:
  struct Entry {
    std::string name;
    Parameter parameter;
    std::shared_ptr<const Module> module;
    Buffer buffer;
  };

  void collect(const std::string& prefix, std::vector<Entry>& out) const;
  void list_modules(std::vector<const Module*>& out) const;

  std::vector<Entry> entries_;
  mutable std::atomic<bool> may_train_ = true;
};

/// The unit that a pipeline schedules.
class Layer : public Module {
 public:
  /// Runs on several devices at once, and again for recomputation, so it must change nothing but
  /// its buffers, and give the same result each time. It also runs with no data, to be measured.
  virtual Value forward(const Value& input) const = 0;
  /// `forward`, for a layer that takes and returns a tensor.
  Tensor operator()(const Tensor& input) const { return forward(input).tensor(); }

  /// True for a first layer that should stay with its weights, such as an embedding: only its
  /// output then crosses the link.
  virtual bool runs_on_host() const { return false; }
};

/// Follows the last layer, on the same device. It may have parameters, as a model's head has.
class Loss : public Module {
 public:
  /// One fp32 number: this micro-batch's share of the loss. The shares are added up, so divide a
  /// mean by this_pass::micro_batches().
  virtual Tensor forward(const Value& output, const Value& labels) const = 0;
};

using Modules = std::vector<std::shared_ptr<const Module>>;
using Layers = std::vector<std::shared_ptr<const Layer>>;

/// Gives memory and first values to the parameters that have none. `modules` are a model's layers
/// and its loss, all in one call. The values depend on the seed and the modules' order alone.
void initialize(const Modules& modules, DType dtype, std::uint64_t seed);

}  // namespace rondo
