#include "rondo/core/context.h"

#include "rondo/core/check.h"

namespace rondo {
namespace {

thread_local Context* current_context = nullptr;

}  // namespace

Context::Context(Stream& stream, Allocator& allocator, const Options& options)
    : stream_(stream),
      allocator_(allocator),
      options_(options),
      outer_(std::exchange(current_context, this)) {}

Context::~Context() { current_context = outer_; }

Context& Context::current() {
  RONDO_CHECK(current_context != nullptr,
              "ops and parameters work inside a layer or loss that a Pipeline runs");
  return *current_context;
}

const Binding& Context::binding(const ParameterBlock& block) const {
  for (const Binding& binding : options_.bindings) {
    if (binding.block == &block) return binding;
  }
  fail("the layer uses a parameter that it does not declare. Use share_parameter or add_module.");
}

Tensor empty(Shape shape, DType dtype) {
  const Context& context = Context::current();
  return allocate_tensor(context.allocator(), context.stream(), std::move(shape), dtype);
}

void check_resident(std::string_view op, std::initializer_list<const Tensor*> tensors) {
  const Device* device = Context::current().stream().device();
  for (const Tensor* tensor : tensors) {
    RONDO_CHECK(!tensor->defined() || storage_of(*tensor).device() == device,
                "{}: the tensor {} is not on the device that is running the layer. Pass it in the "
                "layer's input, or make it a parameter.",
                op, to_string(tensor->shape()));
  }
}

}  // namespace rondo
