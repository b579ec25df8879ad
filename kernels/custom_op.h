#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/core/error.h"
#include "rondo/core/tensor.h"

// An op of your own computes its result, with other ops or with `run_kernel`, and returns it
// through `with_backward`. `gradcheck` tests it.

namespace rondo {

/// Returns `output`, with `backward` in place of the gradient of whatever computed it. `backward`
/// gets the output's gradient, and returns one for each input, of its shape and dtype, or no tensor
/// for zeros. It can use ops and kernels, and captures by value what it needs.
Tensor with_backward(std::string_view op, const std::vector<Tensor>& inputs, const Tensor& output,
                     std::function<std::vector<Tensor>(const Tensor& gradient)> backward);
/// The same for several outputs. An unused one's gradient is zeros; an integer one has no tensor.
std::vector<Tensor> with_backward(
    std::string_view op, const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
    std::function<std::vector<Tensor>(const std::vector<Tensor>& gradients)> backward);

/// Whether the gradient of an input is wanted. If not, `backward` need not compute it. Ask in the
/// op or in its `backward`.
bool needs_gradient(const Tensor& input);

/// A tensor for a kernel to fill, on the device that is running the ops.
Tensor empty(Shape shape, DType dtype);

/// A tensor as a kernel sees it: row-major elements in the memory of its device.
struct KernelTensor {
  /// Null for no tensor.
  void* data = nullptr;
  DType dtype = DType::fp32;
  Shape shape;

  /// Throws unless the dtype is T's. For bf16 and fp16, cast `data`.
  template <class T>
  std::span<T> elements() const {
    if (dtype != dtype_of<T>()) {
      throw InputError("a kernel's tensor holds " + std::string(to_string(dtype)) + ", not " +
                       std::string(to_string(dtype_of<T>())));
    }
    return {static_cast<T*>(data), data != nullptr ? static_cast<std::size_t>(numel(shape)) : 0};
  }
};

/// Either function may be left out, and the op then fails on that kind of device. They write only
/// to tensors that the op has just made, and give the same bits each time.
struct CustomKernel {
  /// Does the work before it returns. It may run later than `run_kernel`, on another thread, so it
  /// captures numbers by value, and no Tensor.
  std::function<void(std::span<const KernelTensor> tensors)> cpu = {};
  /// Queues the work on `stream`, a cudaStream_t of the current device, and does not wait.
  std::function<void(std::span<const KernelTensor> tensors, void* stream)> cuda = {};
  /// For the planner, if the arithmetic outweighs the memory traffic.
  double flops = 0;
};

/// Runs the kernel on its inputs, outputs and workspace, in order with the other ops. It is not
/// called while a layer is being measured, or when a recomputation does not need it.
void run_kernel(std::string_view op, const std::vector<Tensor>& tensors,
                const CustomKernel& kernel);

struct GradcheckOptions {
  /// "host", or a GPU such as "cuda:0".
  std::string device = "host";
  /// The step to each side. It is larger than PyTorch's, since ops have no fp64. A derivative that
  /// misses is tried with an eighth of it and with eight times it too.
  double eps = 4e-3;
  double atol = 1e-3;
  double rtol = 1e-3;
};

struct GradcheckResult {
  bool passed = false;
  /// Which derivative is furthest out, and its two values. Empty if it passed.
  std::string message;

  explicit operator bool() const { return passed; }
};

/// Compares the derivative of each element of `function`'s fp32 result, by each element of the fp32
/// `inputs`, with central differences. Integer inputs are passed as they are. The inputs are in
/// host memory, and should be small, of about unit size, and further than `eps` from any kink. It
/// needs no Eager or Graph. Every call of `function` is in training, with the same random numbers.
GradcheckResult gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});

}  // namespace rondo
