#include "rondo/tools/train/bench.h"

#include <algorithm>
#include <numeric>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/core/system.h"
#include "rondo/tools/train/loop.h"
#include "rondo/tools/train/names.h"

namespace rondo {
namespace {

constexpr std::int64_t kMostSteps = 1'000'000;
constexpr double kLr = 2e-5;
// Low, since a step that overflows has no update, and would be too quick.
constexpr double kLossScale = 128;

TrainOptions training_for(const BenchOptions& options) {
  for (const auto& [flag, count] :
       {std::pair{"--steps", options.steps}, std::pair{"--warmup", options.warmup}}) {
    RONDO_CHECK(count >= 1 && count <= kMostSteps, "{} must be from 1 to a million, not {}", flag,
                count);
  }
  TrainOptions run = options.train;
  run.from_scratch = true;
  if (run.job.dtype == DType::fp16) run.loss_scale = kLossScale;
  // The first measured step starts beside the update before it. So that the window gains nothing by
  // that, another step starts beside its last update. The step for --timings runs alone, after it.
  run.steps = options.warmup + options.steps + (run.timings ? 2 : 1);
  check_train_options(run);
  return run;
}

}  // namespace

double model_flops_per_token(const DecoderConfig& config, std::int64_t row_length) {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  const double hidden = real(config.hidden_size);
  const double queries = real(config.heads.query) * config.heads.size;
  double weights = hidden * real(config.vocab_size);
  double attention = 0;
  for (const BlockConfig& block : config.blocks) {
    const ExpertsConfig& experts = config.experts;
    const DeltaHeads& heads = config.delta_heads;
    const std::int64_t active = experts.per_token * experts.width + experts.shared_width;
    weights += hidden *
               real(block.has_experts ? 3 * active + experts.count : 3 * config.intermediate_size);
    if (block.is_linear) {
      weights += hidden * real(heads.qkv_width() + 2 * (heads.value_width() + heads.value));
      attention += 3 * real(heads.state_size());  // it is read twice, and written
      continue;
    }
    weights +=
        hidden * (real(config.heads.qkv_width()) + queries * (config.gated_attention ? 2 : 1));
    // Two products, each with the half of the row that the mean token sees, or with its window.
    attention +=
        queries * real(block.window > 0 ? std::min(row_length, 2 * block.window) : row_length);
  }
  return (config.tuning.adapter ? 4 : 6) * weights + 6 * attention;
}

Throughput throughput_of(std::int64_t tokens_per_step, std::span<const double> step_seconds) {
  std::vector<double> sorted(step_seconds.begin(), step_seconds.end());
  std::sort(sorted.begin(), sorted.end());
  const auto tokens = static_cast<double>(tokens_per_step);
  const std::size_t count = sorted.size();
  const double mean =
      std::accumulate(sorted.begin(), sorted.end(), 0.0) / static_cast<double>(count);
  return {.tokens_per_second = tokens / mean,
          .slowest = tokens / sorted.back(),
          .median = (tokens / sorted[(count - 1) / 2] + tokens / sorted[count / 2]) / 2,
          .fastest = tokens / sorted.front()};
}

BenchResult bench(const BenchOptions& options, const Log& log) {
  const TrainOptions run = training_for(options);
  Job job(run.job, &run, log);
  const DecoderConfig& config = job.model().config();
  const std::int64_t rows = run.job.batch_size;
  const std::int64_t length = job.max_length();
  RONDO_CHECK(can_imagine_rows(rows, length),
              "--batch-size {} and --max-length {} make too large a step. Lower one.", rows,
              length);
  const Dataset data = Dataset::random(rows, length, config.vocab_size, run.seed);
  const Workload workload = training_on(&data, run);
  const Forecast forecast = job.plan({workload});
  BenchResult result{.parameters = job.model().parameter_count(),
                     .dtype = job.dtype(),
                     .tokens_per_step = rows * length,
                     .micro_batches = forecast.request.micro_batches,
                     .flops_per_token = model_flops_per_token(config, length),
                     .predicted_tokens_per_second = job.predicted_tokens_per_second(forecast),
                     .predicted_host_bytes = forecast.host.total(),
                     .predicted_device_bytes = forecast.device.total()};
  const std::int64_t last = options.warmup + options.steps;
  say(log.info, "measuring steps {} to {} of {}: {} of {} tokens, {}, {} updates",
      options.warmup + 1, last, *run.steps, count_of(rows, "row"), length,
      count_of(result.micro_batches, "micro-batch", "es"), name_in(kUpdateNames, run.update));
  job.load_weights(run.seed);

  std::int64_t replanned_step = 0;
  const auto record = [&](const StepReport& report) {
    if (report.skipped && report.step >= options.warmup && report.step <= last) {
      fail<Error>(
          "step {} had no update, as its gradients are not finite, so its time would mislead. Try "
          "another --dtype, or check initializer_range in config.json.",
          report.step);
    }
    if (report.step > options.warmup && report.step <= last)
      result.step_seconds.push_back(static_cast<double>(report.tokens) / report.tokens_per_second);
    if (report.step >= last) return;
    const std::string next = to_string(job.pipeline().plan());  // the next step is queued already
    if (std::exchange(result.stages, next) != next && report.step > options.warmup)
      replanned_step = report.step + 1;
  };
  const Steps steps{{kLr, Decay::constant, 0, *run.steps}, *run.steps, record};
  const Trainee trainee = trainee_of(job, workload.order(rows));
  AnyOptimizer optimizer = make_optimizer(trainee, run);
  Progress progress;
  if (!run_steps(trainee, optimizer, run, steps, log, progress))
    fail<Error>("stopped at step {}: the gradients are not finite", progress.result.steps);
  job.pipeline().synchronize();
  if (replanned_step > 0) {
    say(log.warning, "the plan changed at step {}. To leave that out, use --warmup {}.",
        replanned_step, replanned_step);
  }

  result.speed = throughput_of(result.tokens_per_step, result.step_seconds);
  result.host_bytes = peak_resident_bytes();
  result.device_bytes = device_peak(job.pipeline());
  return result;
}

std::string to_string(const BenchResult& result) {
  const auto row = [](const char* name, const std::string& measured, const std::string& predicted) {
    return fmt::format("{:<18}{:>12}{:>12}\n", name, measured, predicted);
  };
  const auto tflops = [&](double rate) {
    return fmt::format("{:.4g}", rate * result.flops_per_token / 1e12);
  };
  const Throughput& speed = result.speed;
  return row("", "measured", "predicted") +
         row("tokens_per_second", format_rate(speed.tokens_per_second),
             format_rate(result.predicted_tokens_per_second)) +
         row("model_tflops", tflops(speed.tokens_per_second),
             tflops(result.predicted_tokens_per_second)) +
         row("host_bytes", format_bytes(result.host_bytes),
             format_bytes(result.predicted_host_bytes)) +
         row("device_bytes", format_bytes(result.device_bytes),
             format_bytes(result.predicted_device_bytes)) +
         fmt::format("Over {} of {} tokens: slowest {}, median {}, fastest {} tokens/s\n",
                     count_of(std::ssize(result.step_seconds), "step"),
                     with_commas(result.tokens_per_step), format_rate(speed.slowest),
                     format_rate(speed.median), format_rate(speed.fastest));
}

}  // namespace rondo
