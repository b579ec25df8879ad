#pragma once

#include <span>
#include <string>
#include <vector>

#include "rondo/tools/train/trainer.h"

namespace rondo {

struct DecoderConfig;

struct BenchOptions {
  /// Only what bears on speed is looked at, with `seed` and `on_step`.
  TrainOptions train;
  std::int64_t steps = 10;
  /// The runtime may plan again for step 4, from the times of the first two.
  std::int64_t warmup = 4;
};

/// In tokens a second.
struct Throughput {
  /// All the tokens over all the time. The others are of single steps.
  double tokens_per_second = 0;
  double slowest = 0;
  double median = 0;
  double fastest = 0;
};

struct BenchResult {
  std::int64_t parameters = 0;
  DType dtype = DType::fp32;
  std::int64_t tokens_per_step = 0;
  int micro_batches = 0;
  /// The plan of the measured steps.
  std::string stages;
  /// For each measured step, from the end of the update before it to the end of its own.
  std::vector<double> step_seconds;
  Throughput speed;
  double flops_per_token = 0;
  /// Peaks: of the process, and of the fullest device.
  std::size_t host_bytes = 0;
  std::size_t device_bytes = 0;
  double predicted_tokens_per_second = 0;
  std::size_t predicted_host_bytes = 0;
  std::size_t predicted_device_bytes = 0;

  double model_tflops() const { return speed.tokens_per_second * flops_per_token / 1e12; }
};

/// Of training on rows of that length: 6 for each weight that a token is multiplied by, or 4 in a
/// frozen base, and causal attention. Recomputation and an adapter's own products do not count.
double model_flops_per_token(const DecoderConfig& config, std::int64_t row_length);

/// There must be a step.
Throughput throughput_of(std::int64_t tokens_per_step, std::span<const double> step_seconds);

/// Trains random weights on random tokens, with the plan, split and loop of `train`.
BenchResult bench(const BenchOptions& options, const Log& log = {});

std::string to_string(const BenchResult& result);

}  // namespace rondo
