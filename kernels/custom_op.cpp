#include "rondo/kernels/custom_op.h"

#include <algorithm>

#include "rondo/core/device.h"
#include "rondo/kernels/operands.h"

#if RONDO_CUDA
#include "rondo/core/cuda/stream.h"
#endif

namespace rondo {
namespace {

using Tensors = std::vector<Tensor>;

// What backward must know of a tensor, without keeping its elements.
struct Form {
  explicit Form(const Tensor& tensor) : shape(tensor.shape()), dtype(tensor.dtype()) {}

  Shape shape;
  DType dtype;
};

struct CustomBackward {
  std::string op;
  std::vector<Form> inputs, outputs;
  std::function<Tensors(const Tensors&)> backward;

  // The tape knows only the outputs that are not integers.
  void operator()(Gradients& recorded) const {
    Tensors given(outputs.size());
    for (int i = 0, known = 0; i < std::ssize(outputs); ++i) {
      if (!is_compute_dtype(outputs[i].dtype)) continue;
      const Tensor& gradient = recorded.of_output(known++);
      given[i] = gradient.defined() ? gradient : zeros(outputs[i].shape, outputs[i].dtype);
    }
    const Tensors gradients = unrecorded(given);
    RONDO_CHECK(gradients.size() == inputs.size(),
                "{}: backward returned {} gradients for {} inputs", op, gradients.size(),
                inputs.size());
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const Tensor& gradient = gradients[i];
      if (!gradient.defined() || !recorded.wants(i)) continue;
      RONDO_CHECK(gradient.shape() == inputs[i].shape && gradient.dtype() == inputs[i].dtype,
                  "{}: backward returned {} {} for input {}, which is {} {}", op,
                  to_string(gradient.dtype()), to_string(gradient.shape()), i,
                  to_string(inputs[i].dtype), to_string(inputs[i].shape));
      check_resident(op, {&gradient});
      recorded.add(i, detached(gradient));
    }
  }

  // The ops in `backward` must not be added to the tape that is being run.
  Tensors unrecorded(const Tensors& given) const {
    Context& outer = Context::current();
    Context::Options options = outer.options();
    options.tape = nullptr;
    const Context inner(outer.stream(), outer.allocator(), options);
    Tensors gradients = backward(given);
    outer.count_flops(inner.flops());
    return gradients;
  }
};

struct CustomLaunch {
  std::string op;
  std::vector<KernelTensor> tensors;
  CustomKernel kernel;

  void cpu() const { kernel.cpu(tensors); }
#if RONDO_CUDA
  void cuda(CudaStream& stream) const {
    kernel.cuda(tensors, stream.handle());
    check_cuda(cudaGetLastError(), op.c_str());
  }
#endif
  double flops() const { return kernel.flops; }
};

}  // namespace

Tensors with_backward(std::string_view op, const Tensors& inputs, const Tensors& outputs,
                      std::function<Tensors(const Tensors&)> backward) {
  RONDO_CHECK(backward != nullptr, "{}: the backward function is empty", op);
  Context& context = Context::current();
  context.mark_save_point();
  Tensors results;
  for (const Tensor& output : outputs) {
    check_present(op, output);
    results.push_back(detached(output));
  }
  std::vector<const Tensor*> from;
  std::vector<Tensor*> to;
  for (const Tensor& input : inputs) from.push_back(&input);
  for (Tensor& result : results) {
    if (is_compute_dtype(result.dtype())) to.push_back(&result);
  }
  if (context.tape() != nullptr && !to.empty() &&
      std::any_of(inputs.begin(), inputs.end(), requires_grad)) {
    context.tape()->push(
        from, to,
        CustomBackward{std::string(op), std::vector<Form>(inputs.begin(), inputs.end()),
                       std::vector<Form>(outputs.begin(), outputs.end()), std::move(backward)});
  }
  return results;
}

Tensor with_backward(std::string_view op, const Tensors& inputs, const Tensor& output,
                     std::function<Tensors(const Tensor&)> backward) {
  RONDO_CHECK(backward != nullptr, "{}: the backward function is empty", op);
  return with_backward(
      op, inputs, Tensors{output},
      [of_one = std::move(backward)](const Tensors& given) { return of_one(given[0]); })[0];
}

bool needs_gradient(const Tensor& input) { return requires_grad(input); }

void run_kernel(std::string_view op, const Tensors& tensors, const CustomKernel& kernel) {
  const DeviceKind kind = Context::current().stream().kind();
  RONDO_CHECK(kind != DeviceKind::cpu || kernel.cpu, "{}: the op has no CPU kernel", op);
  RONDO_CHECK(kind != DeviceKind::cuda || kernel.cuda, "{}: the op has no CUDA kernel", op);
  CustomLaunch custom{std::string(op), {}, kernel};
  for (const Tensor& tensor : tensors) {
    check_resident(op, {&tensor});
    custom.tensors.push_back({address_of(tensor), tensor.dtype(), tensor.shape()});
  }
  launch(custom);
}

}  // namespace rondo
