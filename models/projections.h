#pragma once

#include <string>
#include <utility>
#include <vector>

#include "rondo/core/module.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// As PEFT fills a LoRA's first matrix. Its second starts as zeros.
Initializer lora_initializer(std::int64_t inputs);

/// Linear layers that share their input and run as one product, with the adapter's part for each
/// that it targets. They share one dropout mask too.
class Projections final : public Module {
 public:
  using Outputs = std::vector<std::pair<std::string, std::int64_t>>;

  /// `path` is the full name of the module that has them.
  Projections(const DecoderConfig& config, const std::string& path, std::int64_t in,
              const Outputs& outputs, bool with_bias);

  Tensor operator()(const Tensor& x) const;

 private:
  struct Adapted {
    std::int64_t first_column;
    double scale;
    Parameter up;
  };

  Parameter weight_, bias_;
  Parameter downs_;
  Shape ranks_;
  std::vector<Adapted> adapted_;
  double dropout_ = 0;
};

/// down_proj(silu(gate_proj(x)) * up_proj(x)).
class GatedMlp final : public Module {
 public:
  GatedMlp(const DecoderConfig& config, const std::string& path, std::int64_t width);

  Tensor operator()(const Tensor& x) const;

 private:
  const Projections &gate_up_, &down_;
};

}  // namespace rondo
