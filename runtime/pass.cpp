#include "rondo/runtime/pass.h"

#include <climits>

#include "rondo/core/arena.h"
#include "rondo/core/buffer_state.h"
#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/reporting_loss.h"

namespace rondo {
namespace {

// A tensor with no elements, through which to reach a gradient without keeping the values alive.
Tensor handle_to(const std::shared_ptr<Variable>& variable) {
  Tensor handle;
  TensorParts::set_variable(handle, variable);
  return handle;
}

Value run_loss(const Loss& module, const Value& output, const Value& labels) {
  if (const auto* reporting = dynamic_cast<const ReportingLoss*>(&module))
    return reporting->report(output, labels);
  const Tensor loss = module.forward(output, labels);
  RONDO_CHECK(loss.defined() && loss.numel() == 1 && loss.dtype() == DType::fp32,
              "a loss must return one fp32 number, not {} {}", to_string(loss.dtype()),
              to_string(loss.shape()));
  return loss;
}

}  // namespace

Context::Options Pass::context_options() const {
  return {.bindings = setting_.bindings,
          .random_key = setting_.random_key,
          .is_training = layers_.is_training,
          .loss_scale = setting_.loss_scale,
          .on_kernel_error = setting_.on_kernel_error,
          .fp16_accumulation = layers_.fp16_accumulation};
}

Pass::Result Pass::forward(const Value& input, const Value& labels, std::span<const Tensor> buffers,
                           bool keep) {
  return run(input, labels, buffers, keep, nullptr);
}

Value Pass::recompute(const Value& input, const Value& labels, std::span<const Tensor> buffers,
                      const Value& replay) {
  return run(input, labels, buffers, true, &replay).output;
}

Pass::Result Pass::run(const Value& input, const Value& labels, std::span<const Tensor> buffers,
                       bool keep, const Value* replay) {
  const bool wants_input_gradient = keep && layers_.makes_input_gradient(index_);
  const Value leaves = map_tensors(input, [&](const Tensor& tensor) {
    Tensor leaf =
        wants_input_gradient && is_compute_dtype(tensor.dtype()) ? as_leaf(tensor) : tensor;
    inputs_.push_back(TensorParts::variable(leaf));
    return leaf;
  });

  const ListedLayer& listed = layers_[index_];
  PassState state{setting_.micro_batch, setting_.micro_batches};
  state.saves_attention = layers_.saves_attention && !keep && index_ >= layers_.first_trained;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const BufferUse& use = listed.buffers[i];
    state.buffers.push_back({&state_of(use.buffer), buffers[i], use.is_shared});
  }
  Context::Options options = context_options();
  options.tape = keep ? &tape_ : nullptr;
  options.pass = &state;
  if (replay != nullptr) {
    options.recompute_save_points = static_cast<int>(replay->list()[0].integer());
    state.saved = replay->list()[1].list();
    state.saved_attention = replay->list()[2].list();
  }

  const Context context(setting_.stream, setting_.allocator, options);
  const Value output =
      listed.layer ? listed.layer->forward(leaves) : run_loss(*listed.loss, leaves, labels);
  flops_ = context.flops();

  Result result{map_tensors(output, [&](const Tensor& tensor) {
    check_resident("a layer's output", {&tensor});
    outputs_.push_back(TensorParts::variable(tensor));
    return detached(tensor);
  })};
  if (!keep) {
    if (state.asked_if_recomputing) state.saved_attention.clear();
    result.replay = Value::List{state.asked_if_recomputing ? INT_MAX : context.save_points(),
                                std::move(state.saved), std::move(state.saved_attention)};
  }
  for (const BufferBinding& buffer : state.buffers)
    result.changed_buffers.push_back(buffer.changed ? buffer.value : Tensor());
  return result;
}

Value Pass::backward(Value output_gradient) {
  const Context context(setting_.stream, setting_.allocator, context_options());
  if (layers_[index_].loss) {
    tape_.backward(handle_to(outputs_.front()));
  } else {
    RONDO_CHECK(output_gradient.list().size() == outputs_.size(),
                "the layer returned other tensors when it was recomputed");
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      add_gradient(handle_to(outputs_[i]), output_gradient.list()[i].tensor());
    }
    output_gradient = {};  // so that each tensor goes as soon as its op has run
    tape_.backward();
  }
  flops_ = context.flops();
  Value::List input_gradient;
  for (const auto& variable : inputs_)
    input_gradient.emplace_back(take_gradient(handle_to(variable)));
  return input_gradient;
}

std::size_t bytes_of(const Value& value) {
  std::size_t bytes = 0;
  for (const Tensor& tensor : tensors_of(value))
    bytes += aligned_size(std::max<std::size_t>(tensor.bytes(), 1));
  return bytes;
}

}  // namespace rondo
