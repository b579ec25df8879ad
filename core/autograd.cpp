#include "rondo/core/autograd.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/context.h"
#include "rondo/core/elementwise.h"
#include "rondo/core/sparse_gradient.h"

namespace rondo {
namespace {

void accumulate(Variable& variable, Tensor gradient) {
  variable.is_root = false;
  if (variable.sink.defined()) {
    sum_into(variable.sink, variable.sink, gradient);
  } else if (variable.sparse_sink != nullptr) {  // only on the host, where work runs at once
    variable.sparse_sink->add(variable.sparse_offset, address_of(gradient), gradient.dtype(),
                              gradient.numel());
  } else if (!variable.gradient.defined()) {
    variable.gradient = std::move(gradient);
  } else {
    // Always a new tensor: the old one may be another variable's gradient too, or be on its way to
    // the host.
    Tensor sum = empty(gradient.shape(), variable.gradient.dtype());
    sum_into(sum, variable.gradient, gradient);
    variable.gradient = std::move(sum);
  }
}

void start_from(const Tensor& loss) {
  if (!requires_grad(loss)) return;
  Variable& variable = *TensorParts::variable(loss);
  const bool is_only_gradient = !variable.gradient.defined();
  accumulate(variable, full(loss.shape(), loss.dtype(), Context::current().loss_scale()));
  variable.is_root = is_only_gradient;
}

void refuse_second_backward(Gradients& /*gradients*/) {
  fail(
      "backward: the loss depends on an op that an earlier backward has run and released. Add the "
      "losses up and call backward once, or detach the tensor that they share.");
}

}  // namespace

Tensor as_leaf(const Tensor& tensor) {
  Tensor leaf = tensor;
  TensorParts::set_variable(leaf, std::make_shared<Variable>());
  return leaf;
}

Tensor take_gradient(const Tensor& leaf) {
  return requires_grad(leaf) ? std::exchange(TensorParts::variable(leaf)->gradient, {}) : Tensor();
}

void add_gradient(const Tensor& tensor, Tensor gradient) {
  if (requires_grad(tensor) && gradient.defined()) {
    accumulate(*TensorParts::variable(tensor), std::move(gradient));
  }
}

void Gradients::add(int input, Tensor gradient) {
  if (wants(input)) accumulate(*inputs_[input], std::move(gradient));
}

Tensor Gradients::sink(int input, const Tensor& tensor) {
  if (!wants(input)) return {};
  if (inputs_[input]->sink.defined()) return inputs_[input]->sink;
  temporaries_.push_back({input, tensor.dtype(), zeros(tensor.shape(), DType::fp32)});
  return temporaries_.back().sum;
}

void Tape::push(std::span<const Tensor* const> inputs, std::span<Tensor* const> outputs,
                Backward backward) {
  Node& node = nodes_.emplace_back(Node{{}, std::move(backward)});
  for (const Tensor* input : inputs)
    node.gradients.inputs_.push_back(TensorParts::variable(*input));
  for (Tensor* output : outputs) {
    *output = as_leaf(*output);
    node.gradients.outputs_.push_back(TensorParts::variable(*output));
  }
}

void Tape::push(std::function<void()> backward) {
  nodes_.push_back({{}, [backward = std::move(backward)](Gradients&) { backward(); }});
}

bool Tape::Node::run() {
  const auto& outputs = gradients.outputs_;
  const auto has_gradient = [](const auto& output) { return output->gradient.defined(); };
  if (!outputs.empty() && std::none_of(outputs.begin(), outputs.end(), has_gradient)) return false;
  for (const auto& output : outputs)
    gradients.of_outputs_.push_back(std::exchange(output->gradient, {}));
  backward(gradients);
  for (const auto& [input, dtype, sum] : gradients.temporaries_)
    gradients.add(input, dtype == DType::fp32 ? sum : cast(sum, dtype));
  return true;
}

void Tape::backward() {
  for (; !nodes_.empty(); nodes_.pop_back()) nodes_.back().run();
}

void Tape::backward(const Tensor& loss) {
  start_from(loss);
  backward();
}

void Tape::backward_and_keep_the_rest(const Tensor& loss) {
  start_from(loss);
  std::vector<Node> kept;
  std::exception_ptr error;  // thrown last, so that no gradient is left on its way
  for (; !nodes_.empty(); nodes_.pop_back()) {
    Node& node = nodes_.back();
    bool has_run = true;
    try {
      has_run = node.run();
    } catch (...) {
      if (!error) error = std::current_exception();
    }
    if (has_run) {
      Node spent{{}, refuse_second_backward};
      spent.gradients.outputs_ = std::move(node.gradients.outputs_);
      node = std::move(spent);
    }
    const auto& outputs = node.gradients.outputs_;
    const auto is_held = [](const auto& output) { return output.use_count() > 1; };
    if (std::any_of(outputs.begin(), outputs.end(), is_held)) kept.push_back(std::move(node));
  }
  std::move(kept.rbegin(), kept.rend(), std::back_inserter(nodes_));
  if (error) std::rethrow_exception(error);
}

void record(std::initializer_list<const Tensor*> inputs, std::initializer_list<Tensor*> outputs,
            Backward backward, Saves saves) {
  Context& context = Context::current();
  if (saves == Saves::tensors) context.mark_save_point();
  const auto wanted = [](const Tensor* input) { return requires_grad(*input); };
  if (context.tape() != nullptr && std::any_of(inputs.begin(), inputs.end(), wanted)) {
    context.tape()->push(inputs, outputs, std::move(backward));
  }
}

}  // namespace rondo
