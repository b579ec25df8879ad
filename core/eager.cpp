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
    check_may_wait("Eager");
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

  ~State() override {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      if (pass_.buffers[i].changed) buffers_[i]->commit(pass_.buffers[i].value);
    }
  }

  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
    return allocate_host(bytes);
  }

  void backward(const Tensor& loss) {
    Tape recorded = std::exchange(tape_, {});
    const Context unrecorded(stream_, *this);
    recorded.backward(loss);
  }

  const Binding* find(const ParameterBlock* block) const {
    const auto found = std::find_if(bindings_.begin(), bindings_.end(),
                                    [&](const Binding& binding) { return binding.block == block; });
    return found != bindings_.end() ? &*found : nullptr;
  }

 private:
  void bind(const Parameter& parameter, const EagerOptions& options) {
    ParameterBlock& block = *state_of(parameter).block();
    if (!parameter.trainable()) frozen_.push_back(parameter);
    if (find(&block) != nullptr) return;
    block.wait_for_update();
    // A gradient's pages cost nothing until they are written.
    bindings_.push_back(
        {&block, block.weights(),
         options.gradients ? allocate_page_tensor(block.elements(), DType::fp32) : Tensor()});
  }

  void bind(const Buffer& buffer) {
    BufferState* state = &state_of(buffer);
    if (std::find(buffers_.begin(), buffers_.end(), state) != buffers_.end()) return;
    buffers_.push_back(state);
    pass_.buffers.push_back({state, buffer.read()});
  }

  Modules modules_;  // keeps their blocks and buffers alive
  HostStream stream_;
  std::vector<Binding> bindings_;
  std::vector<Parameter> frozen_;
  std::vector<BufferState*> buffers_;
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
  return as_leaf(tensor);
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

Tensor Eager::gradient(const Tensor& variable) const {
  RONDO_CHECK(requires_grad(variable), "gradient: the tensor did not come from Eager::variable");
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
