#include "rondo/runtime/pipeline.h"

#include "rondo/core/check.h"
#include "rondo/runtime/scheduler.h"

namespace rondo {

Pipeline::Pipeline(const Runtime& runtime, Layers layers)
    : scheduler_(std::make_unique<Scheduler>(workers_of(runtime), std::move(layers))) {}

Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;
Pipeline::~Pipeline() = default;

std::shared_future<double> Pipeline::forward_backward(const MicroBatches& inputs,
                                                      const MicroBatches& labels,
                                                      std::shared_ptr<const Loss> loss) {
  RONDO_CHECK(loss, "forward_backward needs a loss");
  return scheduler_->run<double>({inputs, labels, std::move(loss), true}, add_losses);
}

std::shared_future<double> Pipeline::evaluate(const MicroBatches& inputs,
                                              const MicroBatches& labels,
                                              std::shared_ptr<const Loss> loss) {
  RONDO_CHECK(loss, "evaluate needs a loss");
  return scheduler_->run<double>({inputs, labels, std::move(loss), false}, add_losses);
}

std::shared_future<MicroBatches> Pipeline::forward(const MicroBatches& inputs) {
  return scheduler_->run<MicroBatches>({inputs, {}, nullptr, false},
                                       [](const MicroBatches& outputs) { return outputs; });
}

std::shared_future<StepResult> Pipeline::step(Optimizer& optimizer, const StepOptions& options) {
  return scheduler_->step(optimizer, options);
}

void Pipeline::synchronize() { scheduler_->synchronize(); }

Scheduler& scheduler_of(Pipeline& pipeline) { return *pipeline.scheduler_; }

}  // namespace rondo
