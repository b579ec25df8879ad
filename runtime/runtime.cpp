#include "rondo/runtime/runtime.h"

#include "rondo/runtime/workers.h"

namespace rondo {

Runtime::Runtime(const RuntimeOptions& options) : workers_(std::make_shared<Workers>(options)) {}

DType Runtime::default_dtype() const {
  return workers_->devices().front()->kind() == DeviceKind::cuda ? DType::bf16 : DType::fp32;
}

const std::shared_ptr<Workers>& workers_of(const Runtime& runtime) { return runtime.workers_; }

}  // namespace rondo
