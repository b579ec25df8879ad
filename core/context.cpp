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
              "ops work inside a layer or loss that a Pipeline runs, or while a Graph lives, or "
              "an Eager");
  return *current_context;
}

void Context::note_host_read() {
  if (current_context != nullptr) current_context->mark_save_point();
}

const Binding& Context::binding(const ParameterBlock& block) const {
  for (const Binding& binding : options_.bindings) {
    if (binding.block == &block) return binding;
  }
  fail(
      "a parameter is used outside a layer, or by a layer that does not declare it with "
      "add_parameter, share_parameter or add_module. With no pipeline, give its module to Eager.");
}

Tensor empty(Shape shape, DType dtype) {
  const Context& context = Context::current();
  return allocate_tensor(context.allocator(), context.stream(), std::move(shape), dtype);
}

Tensor copy_here(const Tensor& tensor) {
  Tensor copy = empty(tensor.shape(), tensor.dtype());
  copy_into(copy, tensor, Context::current().stream());
  return copy;
}

void check_resident(std::string_view op, std::initializer_list<const Tensor*> tensors) {
  const Device* device = Context::current().stream().device();
  for (const Tensor* tensor : tensors) {
    RONDO_CHECK(!tensor->defined() || storage_of(*tensor).device() == device,
                "{}: the tensor {} is not on the device that is running {}.", op,
                to_string(tensor->shape()),
                Context::current().options().pass != nullptr
                    ? "the layer. Pass it in the layer's input, or make it a parameter or a buffer"
                    : "the op. Graph::constant puts it there");
  }
}

}  // namespace rondo
