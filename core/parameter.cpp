#include "rondo/core/parameter.h"

#include <algorithm>

#include "rondo/core/autograd.h"
#include "rondo/core/check.h"
#include "rondo/core/context.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"

namespace rondo {
namespace {

bool is_frozen(const Parameter& parameter, const Binding& binding) {
  const auto is_listed = [&](const Parameter& part) {
    return std::find(binding.frozen.begin(), binding.frozen.end(), part) != binding.frozen.end();
  };
  const std::vector<Parameter>& parts = state_of(parameter).parts;
  return parts.empty() ? is_listed(parameter) : std::all_of(parts.begin(), parts.end(), is_listed);
}

void refuse_packed(const Parameter& parameter, const char* use) {
  RONDO_CHECK(packing_of(parameter) == nullptr,
              "this weight is part of a frozen base, and is stored in fewer bits, so it cannot be "
              "{}. Name its module in `train_modules`, or load the model trainable, with no "
              "adapter.",
              use);
}

}  // namespace

ParameterState& state_of(const Parameter& parameter) {
  RONDO_CHECK(parameter.defined(),
              "this Parameter is empty. Modules make them: see add_parameter.");
  return *parameter.state_;
}

const Shape& Parameter::shape() const { return state_of(*this).shape; }

bool Parameter::trainable() const {
  const ParameterState& state = state_of(*this);
  if (state.parts.empty()) return state.trainable;
  return std::any_of(state.parts.begin(), state.parts.end(),
                     [](const Parameter& part) { return part.trainable(); });
}

void Parameter::set_trainable(bool trainable) const {
  ParameterState& state = state_of(*this);
  if (trainable) refuse_packed(*this, "trained");
  state.trainable = trainable;
  for (const Parameter& part : state.parts) part.set_trainable(trainable);
}

Parameter::operator Tensor() const {
  if (!defined()) return {};
  if (packing_of(*this) != nullptr) {
    const Weights weights(*this);
    RONDO_CHECK(!weights.is_transposed(), "MXFP4 weights serve only their own model's experts");
    return weights.expand(0, shape()[0]);
  }
  const Context& context = Context::current();
  const Binding& binding = context.binding(*state_->block());
  Tensor tensor = view(binding.weights, state_->offset(), state_->shape);
  if (context.tape() == nullptr || is_frozen(*this, binding)) return tensor;
  if (binding.gradient.defined()) {
    TensorParts::set_variable(
        tensor, std::make_shared<Variable>(
                    Variable{.sink = view(binding.gradient, state_->offset(), shape())}));
  } else if (binding.sparse_gradient != nullptr) {
    TensorParts::set_variable(
        tensor, std::make_shared<Variable>(Variable{.sparse_sink = binding.sparse_gradient,
                                                    .sparse_offset = state_->offset()}));
  }
  return tensor;
}

Tensor Parameter::read() const {
  Tensor values = Tensor::zeros(shape(), DType::fp32);
  read_weights(*this, 0, values.numel(), address_of(values), DType::fp32);
  return values;
}

void Parameter::write(const Tensor& values) const {
  RONDO_CHECK(values.on_host() && is_compute_dtype(values.dtype()),
              "Parameter::write takes an fp32, bf16 or fp16 tensor in host memory");
  RONDO_CHECK(values.shape() == shape(), "Parameter::write: the shape {} is not the parameter's {}",
              to_string(values.shape()), to_string(shape()));
  refuse_packed(*this, "written");
  if (state_->parts.empty()) {
    state_->block()->overwrite(state_->offset(), values.numel(), [&] {
      write_weights(*this, 0, values.numel(), address_of(values), values.dtype());
    });
    state_->has_values = true;
  }
  for (const Parameter& part : state_->parts) {
    part.write(view(values, part.state_->offset_in_placement, part.shape()));
  }
}

Tensor Parameter::gradient() const {
  const ParameterState& state = state_of(*this);
  return state.block()->read_gradient(state.offset(), state.shape);
}

}  // namespace rondo
