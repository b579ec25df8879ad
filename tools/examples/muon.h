#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <stdexcept>

#include "rondo/core/eager.h"
#include "rondo/kernels/ops.h"
#include "rondo/optim/step_function.h"

// An optimizer of one's own: torch.optim's Muon, for matrices, as a step function.
//
//     const Muon muon({.lr = 0.02});
//     pipeline.step(muon);

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  /// Scales steps to the size of AdamW's, so that the same rate serves.
  bool match_rms_adamw = false;
};

class Muon {
 public:
  explicit Muon(const MuonOptions& options) : options_(options) {}

  void operator()(std::span<const rondo::ParameterView> block) const {
    const rondo::Eager eager;
    for (const rondo::ParameterView& view : block) update(view);
  }

 private:
  using Momenta = std::vector<std::pair<rondo::Parameter, rondo::Tensor>>;

  // Five Newton-Schulz steps bring every singular value near 1. PyTorch takes them in bf16.
  static rondo::Tensor orthogonalized(const rondo::Tensor& matrix) {
    const bool is_tall = matrix.size(0) > matrix.size(1);
    rondo::Tensor x = is_tall ? transpose(matrix, 0, 1) : matrix;
    x = x / clamp_min(sqrt(sum(square(x))), 1e-7);
    for (int step = 0; step < 5; ++step) {
      const rondo::Tensor gram = linear(x, x);
      x = 3.4445 * x + matmul(2.0315 * matmul(gram, gram) - 4.775 * gram, x);
    }
    return is_tall ? transpose(x, 0, 1) : x;
  }

  rondo::Tensor& momentum_of(const rondo::Parameter& parameter) const {
    for (auto& [owner, momentum] : *momenta_) {
      if (owner == parameter) return momentum;
    }
    const rondo::Tensor zeros = rondo::Tensor::zeros(parameter.shape(), rondo::DType::fp32);
    return momenta_->emplace_back(parameter, zeros).second;
  }

  void update(const rondo::ParameterView& view) const {
    const rondo::Shape& shape = view.parameter.shape();
    if (shape.size() != 2) throw std::invalid_argument("Muon takes only matrices");
    const rondo::Tensor gradient =
        rondo::Tensor::from(std::vector(view.gradient.begin(), view.gradient.end()), shape);
    const auto blend = [&](const rondo::Tensor& old) {
      return options_.momentum * old + (1 - options_.momentum) * gradient;
    };
    rondo::Tensor& momentum = momentum_of(view.parameter);
    momentum = blend(momentum);
    const rondo::Tensor direction = orthogonalized(options_.nesterov ? blend(momentum) : momentum);

    const auto rows = static_cast<double>(shape[0]);
    const auto columns = static_cast<double>(shape[1]);
    const double scale = options_.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                                  : std::sqrt(std::max(1.0, rows / columns));
    const std::span<const float> steps = direction.elements<float>();
    for (std::size_t i = 0; i < steps.size(); ++i)
      view.weights[i] -= options_.lr * (options_.weight_decay * view.weights[i] + scale * steps[i]);
  }

  MuonOptions options_;
  /// Shared, since each step takes a copy of its function.
  std::shared_ptr<Momenta> momenta_ = std::make_shared<Momenta>();
};
