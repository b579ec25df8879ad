#include "rondo/core/eager.h"

#include <algorithm>

#include "rondo/core/autograd.h"
#include "rondo/core/buffer_state.h"
#include "rondo/core/check.h"
#include "rondo/core/context.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"

namespace rondo {

class Eager::State final : public Allocator {
 public:
  State(const Modules& modules, const EagerOptions& options) : modules_(modules) {
    if (!modules.empty()) check_may_wait("An Eager with modules");
    for (const auto& module : modules) {
      RONDO_CHECK(module != nullptr, "Eager: a module is null");
      for (const auto& [name, parameter] : module->named_parameters()) bind(parameter, options);
      for (const auto& [name, buffer] : module->named_buffers()) bind(buffer);
    }
    for (Binding& binding : bindings_) binding.frozen = frozen_;
    context_.emplace(stream_, *this,
                     Context::Options{.bindings = bindings_,
                                      .tape = options.gradients ? &tape_ : nullptr,
                                      .random_key = RandomKey(options.seed).child("eager"),
                                      .is_training = options.training,
                                      .pass = &pass_});
  }

  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
    return allocate_host(bytes);
  }

  Tensor add_variable(const Tensor& tensor) {
    std::erase_if(variables_, [](const auto& variable) { return variable.expired(); });
    Tensor leaf = as_leaf(tensor);
    variables_.push_back(TensorParts::variable(leaf));
    return leaf;
  }

  bool is_variable(const Tensor& tensor) const {
    return requires_grad(tensor) &&
           std::any_of(variables_.begin(), variables_.end(), [&](const auto& variable) {
             return variable.lock() == TensorParts::variable(tensor);
           });
  }

  void backward(const Tensor& loss) {
    Context::Options options = context_->options();
    options.tape = nullptr;
    pass_.saved.clear();  // nothing is ever recomputed
    const Context unrecorded(stream_, *this, options);
    tape_.backward_and_keep_the_rest(loss);
  }

  void discard_gradients() {
    for (const Binding& binding : bindings_) {
      if (binding.gradient.defined())
        stream_.zero(address_of(binding.gradient), binding.gradient.bytes());
    }
    for (const auto& weak : variables_) {
      if (const std::shared_ptr<Variable> variable = weak.lock()) variable->gradient = {};
    }
  }

  Binding* find(const ParameterBlock* block) {
    const auto found = std::find_if(bindings_.begin(), bindings_.end(),
                                    [&](const Binding& binding) { return binding.block == block; });
    return found != bindings_.end() ? &*found : nullptr;
  }

 private:
  void bind(const Parameter& parameter, const EagerOptions& options) {
    ParameterBlock& block = *state_of(parameter).block();
    Binding* binding = find(&block);
    if (binding == nullptr) {
      block.wait_for_update();
      binding = &bindings_.emplace_back(Binding{&block, block.weights()});
    }
    if (!parameter.trainable()) {
      frozen_.push_back(parameter);
    } else if (options.gradients && !binding->gradient.defined()) {
      binding->gradient = allocate_page_tensor(block.elements(), DType::fp32);
    }
  }

  // With no value of its own, the binding reads and writes the buffer itself.
  void bind(const Buffer& buffer) {
    state_of(buffer).settle();
    pass_.buffers.push_back({&state_of(buffer)});
  }

  Modules modules_;  // keeps their blocks and buffers alive
  HostStream stream_;
  std::vector<Binding> bindings_;
  std::vector<Parameter> frozen_;
  std::vector<std::weak_ptr<Variable>> variables_;
  PassState pass_;
  Tape tape_;
  std::optional<Context> context_;
};

Eager::Eager(const Modules& modules, const EagerOptions& options)
    : state_(std::make_unique<State>(modules, options)) {}

Eager::~Eager() = default;

Tensor Eager::variable(const Tensor& tensor) {
  RONDO_CHECK(tensor.on_host() && is_compute_dtype(tensor.dtype()),
              "a variable is an fp32, bf16 or fp16 tensor in host memory");
  return state_->add_variable(tensor);
}

void Eager::backward(const Tensor& loss) {
  RONDO_CHECK(loss.on_host() && loss.numel() == 1 && loss.dtype() == DType::fp32,
              "backward: a loss is one fp32 number in host memory, not {} {}",
              to_string(loss.dtype()), to_string(loss.shape()));
  RONDO_CHECK(requires_grad(loss),
              "backward: the loss depends on no variable and no trainable parameter, or "
              "EagerOptions::gradients is off");
  state_->backward(loss);
}

void Eager::discard_gradients() { state_->discard_gradients(); }

Tensor Eager::gradient(const Tensor& variable) const {
  RONDO_CHECK(state_->is_variable(variable),
              "gradient: the tensor did not come from Eager::variable, and no other keeps one");
  const Tensor& gradient = TensorParts::variable(variable)->gradient;
  return gradient.defined() ? gradient.to(DType::fp32)
                            : Tensor::zeros(variable.shape(), DType::fp32);
}

Tensor Eager::gradient(const Parameter& parameter) const {
  const ParameterState& place = state_of(parameter);
  const Binding* binding = state_->find(place.block().get());
  RONDO_CHECK(binding != nullptr, "gradient: the parameter is in none of this Eager's modules");
  if (!binding->gradient.defined()) return Tensor::zeros(place.shape, DType::fp32);
  return copy_on_heap(view(binding->gradient, place.offset(), place.shape));
}

}  // namespace rondo
