#include "rondo/runtime/pass.h"

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/core/numeric.h"

namespace rondo {
namespace {

bool has_tensor(const Value& leaf) { return leaf.is_tensor() && leaf.tensor().defined(); }

// The same elements, outside any tape.
Tensor detached(const Tensor& tensor) { return view(tensor, 0, tensor.shape()); }

// A tensor with no elements, through which to reach a gradient without keeping the values alive.
Tensor handle_to(const std::shared_ptr<Variable>& variable) {
  Tensor handle;
  TensorParts::set_variable(handle, variable);
  return handle;
}

}  // namespace

Value Pass::forward(const Value& input, const Value& labels, const Options& options) {
  const bool wants_input_gradient = options.keep && index_ > layers_.first_trained;
  const Value leaves = map_tensors(input, [&](const Tensor& tensor) {
    Tensor leaf =
        wants_input_gradient && is_compute_dtype(tensor.dtype()) ? as_leaf(tensor) : tensor;
    inputs_.push_back(TensorParts::variable(leaf));
    return leaf;
  });

  const Context context(stream_, allocator_,
                        {bindings_, options.keep ? &tape_ : nullptr, options.random_key,
                         options.recompute_save_points});
  const ListedLayer& listed = layers_[index_];
  const Value output =
      listed.layer ? listed.layer->forward(leaves) : Value(listed.loss->forward(leaves, labels));
  if (listed.loss) {
    const Tensor& loss = output.tensor();
    RONDO_CHECK(loss.defined() && loss.numel() == 1 && loss.dtype() == DType::fp32,
                "a loss must return one fp32 number, not {} {}", to_string(loss.dtype()),
                to_string(loss.shape()));
  }
  save_points_ = context.save_points();
  flops_ += context.flops();
  return map_tensors(output, [&](const Tensor& tensor) {
    check_resident("a layer's output", {&tensor});
    outputs_.push_back(TensorParts::variable(tensor));
    return detached(tensor);
  });
}

Value Pass::backward(Value output_gradient) {
  const Context context(stream_, allocator_, {.bindings = bindings_});
  if (layers_[index_].loss) {
    tape_.backward(handle_to(outputs_.front()));
  } else {
    RONDO_CHECK(output_gradient.list().size() == outputs_.size(),
                "layer {} returned other tensors when it was recomputed", index_);
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      add_gradient(handle_to(outputs_[i]), output_gradient.list()[i].tensor());
    }
    output_gradient = {};  // so that each tensor goes as soon as its op has run
    tape_.backward();
  }
  flops_ += context.flops();
  Value::List input_gradient;
  for (const auto& variable : inputs_)
    input_gradient.emplace_back(take_gradient(handle_to(variable)));
  return input_gradient;
}

Value map_tensors(const Value& value, const std::function<Tensor(const Tensor&)>& change) {
  return value.map_leaves(
      [&](const Value& leaf) { return has_tensor(leaf) ? Value(change(leaf.tensor())) : leaf; });
}

std::size_t bytes_of(const Value& value) {
  std::size_t bytes = 0;
  value.for_each_leaf([&](const Value& leaf) {
    if (has_tensor(leaf)) bytes += aligned_size(std::max<std::size_t>(leaf.tensor().bytes(), 1));
  });
  return bytes;
}

}  // namespace rondo
