#include "rondo/optim/adamw.h"

#include <cmath>
#include <limits>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/optim/adamw_kernel.h"

namespace rondo {
namespace {

void check(const AdamWOptions& options) {
  for (const auto& [name, beta] : {std::pair{"beta1", options.beta1}, {"beta2", options.beta2}}) {
    RONDO_CHECK(beta >= 0 && beta < 1, "AdamW: {} must be at least 0 and below 1, not {}", name,
                beta);
  }
  RONDO_CHECK(std::isfinite(options.eps) && options.eps >= std::numeric_limits<float>::min(),
              "AdamW: eps must be above 0 in fp32, or a gradient of 0 gives NaN; it is {}",
              options.eps);
  RONDO_CHECK(std::isfinite(options.weight_decay) && options.weight_decay >= 0,
              "AdamW: weight_decay must be 0 or more, not {}", options.weight_decay);
}

AdamWCoefficients coefficients_of(const AdamWOptions& options, const ParameterStep& step) {
  const auto t = static_cast<double>(step.number);
  return {.decay = static_cast<float>(1 - step.lr * options.weight_decay),
          .beta1 = static_cast<float>(options.beta1),
          .one_minus_beta1 = static_cast<float>(1 - options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .one_minus_beta2 = static_cast<float>(1 - options.beta2),
          .step_size = static_cast<float>(step.lr / (1 - std::pow(options.beta1, t))),
          .rms_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, t))),
          .eps = static_cast<float>(options.eps)};
}

}  // namespace

AdamW::AdamW(std::vector<Parameter> parameters, const AdamWOptions& options)
    : AdamW(std::vector<AdamWGroup>{{.parameters = std::move(parameters)}}, options) {}

AdamW::AdamW(std::vector<AdamWGroup> groups, const AdamWOptions& options) : Optimizer(options.lr) {
  check(options);
  std::vector<std::vector<Parameter>> parameters;
  std::vector<AdamWOptions> group_options;
  for (AdamWGroup& group : groups) {
    parameters.push_back(std::move(group.parameters));
    AdamWOptions& own = group_options.emplace_back(options);
    own.weight_decay = group.weight_decay.value_or(options.weight_decay);
    check(own);
  }
  const auto kernel_for = [group_options](const ParameterStep& step) -> SliceKernel {
    return [coefficients = coefficients_of(group_options[step.group], step)](const Slice& slice) {
      adamw_kernel(slice, coefficients);
    };
  };
  engine_ = std::make_shared<ElementwiseOptimizer>(
      parameters, UpdateRule{.name = "AdamW", .moments = 2, .kernel_for = kernel_for});
}

std::shared_ptr<Update> AdamW::make_update() { return engine_->make_update(lr()); }

}  // namespace rondo
