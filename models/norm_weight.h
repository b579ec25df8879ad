#pragma once

#include "rondo/core/parameter.h"
#include "rondo/kernels/ops.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// An RMSNorm's weight, which some families store less 1.
class NormWeight {
 public:
  static Initializer initializer(const DecoderConfig& config) {
    return {.mean = config.norms_less_one ? 0.0F : 1.0F};
  }

  NormWeight() = default;
  NormWeight(const DecoderConfig& config, Parameter stored)
      : stored_(std::move(stored)), is_less_one_(config.norms_less_one) {}

  operator Tensor() const { return is_less_one_ ? add(stored_, 1.0) : Tensor(stored_); }

 private:
  Parameter stored_;
  bool is_less_one_ = false;
};

}  // namespace rondo
