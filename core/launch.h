// Apart from context.h, so that only the files with kernels depend on whether CUDA is built.
#pragma once

#include <exception>

#include "rondo/core/context.h"

namespace rondo {

/// Queues a kernel on the current stream. A kernel is a struct of plain arguments with the members
///
///     void cpu() const;                     // does the work before it returns
///     void cuda(CudaStream& stream) const;  // queues it
///     double flops() const;                 // only if its arithmetic outweighs its memory traffic
template <class Kernel>
void launch(const Kernel& kernel) {
  Context& context = Context::current();
  if (context.skips_kernels()) return;
  if constexpr (requires { kernel.flops(); }) context.count_flops({kernel.flops()});
  Stream& stream = context.stream();
  if (stream.kind() == DeviceKind::cpu) {
    static_cast<CpuStream&>(stream).run([kernel, on_error = context.options().on_kernel_error] {
      try {
        kernel.cpu();
      } catch (...) {
        if (!on_error) throw;
        (*on_error)(std::current_exception());
      }
    });
  }
#if RONDO_CUDA
  if (stream.kind() == DeviceKind::cuda) kernel.cuda(as_cuda(stream));
#endif
}

}  // namespace rondo
