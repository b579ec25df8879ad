#include "rondo/tools/train/run_plan.h"

#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/say.h"
#include "rondo/kernels/attention.h"
#include "rondo/runtime/device_list.h"
#include "rondo/runtime/hosts/link.h"
#include "rondo/tools/train/advice.h"
#include "rondo/tools/train/drawing.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/optimizer_choice.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLabelWidth = 10;
constexpr std::size_t kLineWidth = 90;
constexpr int kMostHosts = 4096;
// Measured: what Open MPI adds to a process.
constexpr std::size_t kMpiBytes = 16 << 20;

Hardware hardware_of(const PlanOptions& options, std::size_t data_bytes) {
  const JobOptions& job = options.train.job;
  const bool is_named = !options.hardware.empty();
  Hardware hardware =
      is_named ? named_hardware(options.hardware, job.dtype, job.runtime.fp16_accumulation)
               : this_machine(job.runtime, job.dtype);
  if (is_named) hardware.program_bytes += data_bytes;
  Machine& machine = hardware.machine;
  if (job.runtime.ram > 0) machine.host_memory = job.runtime.ram;
  machine.host_memory_rate = options.ram_rate.value_or(machine.host_memory_rate);
  machine.upload_rate = machine.download_rate = options.link_rate.value_or(machine.upload_rate);
  machine.network_rate = options.network_rate.value_or(machine.network_rate);
  if (!is_named && options.hosts > 1) hardware.program_bytes += kMpiBytes;
  return hardware;
}

void check_machine(const PlanOptions& options) {
  for (const auto& [flag, rate] :
       {std::pair{"--ram-rate", options.ram_rate}, std::pair{"--link-rate", options.link_rate},
        std::pair{"--network-rate", options.network_rate}}) {
    RONDO_CHECK(!rate || (*rate >= 1e6 && *rate <= 1e15),
                "{} is in GB/s, and must be from 0.001 to a million", flag);
  }
  RONDO_CHECK(options.hosts >= 1 && options.hosts <= kMostHosts, "--hosts must be from 1 to {}",
              kMostHosts);
  RONDO_CHECK(options.hosts > 1 || !options.network_rate, "--network-rate needs --hosts");
  if (options.hardware.empty()) return;
  named_hardware(options.hardware, {});
  RONDO_CHECK(options.train.job.runtime.devices == "auto",
              "give --hardware or --devices, not both");
}

std::string format_hours(double hours) {
  if (hours >= 1) return fmt::format("{:.1f} hours", hours);
  return hours >= 1.0 / 60 ? fmt::format("{:.0f} min", hours * 60)
                           : fmt::format("{:.0f} s", std::ceil(hours * 3600));
}

// Fills in a RunPlan's figures and its text together, a topic at a time.
class Reporter {
 public:
  Reporter(const PlanOptions& options, fs::path folder, Forecaster& forecaster, Scenario scenario)
      : options_(options),
        folder_(std::move(folder)),
        forecaster_(forecaster),
        scenario_(std::move(scenario)),
        forecast_(forecaster.forecast(scenario_)) {}

  RunPlan run() && {
    model();
    machine();
    verdict();
    step();
    memory();
    if (forecast_.fits()) speed();
    return std::move(plan_);
  }

 private:
  // Breaks long text at the space that ends a `gap`.
  void line(std::string_view label, std::string_view text, std::string_view gap = " ") {
    constexpr std::size_t kRoom = kLineWidth - kLabelWidth;
    while (!text.empty()) {
      const std::size_t found = text.size() > kRoom ? text.rfind(gap, kRoom - 1) : text.npos;
      const std::size_t end = found == text.npos ? text.size() : found + gap.size() - 1;
      plan_.text +=
          fmt::format("{:{}}{}\n", std::exchange(label, ""), kLabelWidth, text.substr(0, end));
      text.remove_prefix(std::min(end + 1, text.size()));
    }
  }

  void model() {
    const DecoderConfig& config = forecaster_.config();
    plan_.parameters = forecaster_.parameter_count(scenario_);
    line("model", fmt::format("{}: {} parameters, {} blocks, in {}", scenario_.job.model,
                              with_commas(plan_.parameters), config.blocks.size(),
                              to_string(scenario_.dtype())));
    line("", describe_tuning(config, forecaster_.decoder(scenario_.dtype())));
  }

  void machine() {
    const Hardware& hardware = scenario_.hardware;
    const Machine& machine = hardware.machine;
    line("machine",
         fmt::format("{}, with {} of RAM{}", hardware.name, format_bytes(machine.host_memory),
                     scenario_.job.runtime.ram > 0 ? ""
                     : options_.hardware.empty()   ? " available"
                                                   : " (assumed; see --ram)"));
    line("assumed",
         fmt::format("{:.3g} TFLOP/s a device ({}), links at {:g} GB/s, RAM at {:g} GB/s",
                     machine.flop_rate / 1e12, hardware.basis, machine.upload_rate / 1e9,
                     machine.host_memory_rate / 1e9));
    if (options_.hosts == 1) return;
    const std::size_t trained =
        count_elements(forecaster_.decoder(scenario_.dtype()).tuned_parameters()) *
        size_of(scenario_.dtype());
    // The others' part of its gradient, and its own part of the weights to each of them.
    const double copies = 1 + (options_.hosts - 2) * forecaster_.owned_share(scenario_);
    plan_.network_bytes = std::llround(copies * static_cast<double>(trained));
    line("hosts", fmt::format("{} like it, each sending {} a step at {:g} GB/s. Memory, tokens a "
                              "step and stages are each host's.",
                              options_.hosts, format_bytes(plan_.network_bytes),
                              machine.network_rate / 1e9));
  }

  // From here on, a run that lacks only RAM is shown with enough.
  void verdict() {
    plan_.fits = forecast_.fits();
    plan_.host_limit = forecast_.machine.host_memory;
    if (plan_.fits) return line("fits", "yes");
    line("fits", "no: " + shortfall(forecaster_, scenario_, forecast_));
    std::vector<Remedy> remedies = find_remedies(forecaster_, scenario_, forecast_, true);
    for (const Remedy& remedy : remedies) {
      plan_.fits_with.push_back(remedy.change);
      const Speed speed = predict_speed(forecaster_, remedy.scenario, remedy.forecast);
      line(plan_.fits_with.size() == 1 ? "fits with" : "or with",
           fmt::format("{:<28} (predicted: {} tokens/s)", remedy.change,
                       format_rate(speed.tokens_per_second)));
    }
    if (remedies.empty() || !remedies.front().only_adds_ram) return;
    plan_.text += fmt::format("\nWith {}:\n", remedies.front().change);
    scenario_ = std::move(remedies.front().scenario);
    forecast_ = std::move(remedies.front().forecast);
  }

  void step() {
    const Survey& survey = forecast_.surveys.front();
    const bool has_data = scenario_.workloads.front().data != nullptr;
    plan_.micro_batches = forecast_.request.micro_batches;
    plan_.rounds = forecast_.fits_device() ? forecast_.rounds() : 0;
    line("step",
         fmt::format("{}, {}{} tokens, in {}{} of up to {}{}, --update {}",
                     count_of(ceil_div(scenario_.job.batch_size, options_.hosts), "row"),
                     has_data ? "on average " : "", with_commas(std::llround(survey.tokens)),
                     has_data ? "up to " : "", count_of(plan_.micro_batches, "micro-batch", "es"),
                     with_commas(survey.largest.tokens),
                     plan_.rounds > 1 ? fmt::format(", in {} rounds", plan_.rounds) : "",
                     name_in(kUpdateNames, scenario_.update)));
    if (forecast_.fits_device() && forecast_.split.tokens != forecast_.wanted_tokens)
      line("", lowered_split(forecast_));
    if (forecast_.fits() && survey.largest.max_length >= kLongRow) {
      line("", forecast_.request.settings.saves_attention
                   ? "Attention's results are saved for long rows, and not recomputed."
                   : "Attention is recomputed: to save its results would not fit, or not pay.");
    }
  }

  void memory() {
    plan_.host_bytes = forecast_.host.total();
    plan_.device_limit = forecast_.machine.device_memory;
    plan_.device_bytes =
        forecast_.fits_device() ? forecast_.device.total() : forecast_.least_device_memory;
    line("host", (forecast_.fits_device() ? "" : "at least ") + to_string(forecast_.host), ", ");
    if (!forecast_.fits_device()) return;
    line("device", to_string(forecast_.device), ", ");
    const bool reserves = scenario_.hardware.kind == DeviceKind::cuda;
    line("", fmt::format("of {}{}", format_bytes(plan_.device_limit),
                         reserves ? ", all of which the run reserves" : ""));
  }

  void speed() {
    const Speed speed = predict_speed(forecaster_, scenario_, forecast_, kDrawnSteps);
    plan_.predicted_tokens_per_second = speed.tokens_per_second;
    line("speed", fmt::format("predicted: {} tokens/s, {} a step, devices {:.0f}% busy",
                              format_rate(speed.tokens_per_second),
                              format_seconds(speed.step.seconds), 100 * speed.step.busy_share));
    line("limit", bottleneck(forecaster_, scenario_, forecast_));
    if (scenario_.update == UpdateMode::exact) {
      const AsyncAdvice advice = weigh_async(forecaster_, scenario_, forecast_);
      plan_.async_pays = advice.pays;
      line("update", advice.text);
    }
    if (scenario_.workloads.front().data != nullptr) whole_run(speed.step.seconds);
    plan_.plan = plan_of(forecast_.schedule);
    line("stages", summarize(plan_.plan), ", ");
    line("", fmt::format("Layer 0 is the embedding, on the host; {} is the head with the loss.",
                         forecast_.request.size() - 1));
    plan_.text += '\n' + draw_step(speed.step, forecast_.machine.devices);
  }

  void whole_run(double step_seconds) {
    const std::int64_t steps = scenario_.workloads.front().batches(scenario_.job.batch_size);
    plan_.predicted_hours = static_cast<double>(steps) * step_seconds / 3600;
    line("time", fmt::format("predicted: {} for {}", format_hours(*plan_.predicted_hours),
                             count_of(steps, "step")));
    const TrainOptions& run = options_.train;
    const DType source = declared_dtype_of(folder_);
    const bool has_weights = fs::exists(folder_ / "model.safetensors") ||
                             fs::exists(folder_ / "model.safetensors.index.json");
    const bool downloads = !run.from_scratch && !has_weights;
    const std::size_t download = downloads ? plan_.parameters * size_of(source) : 0;
    const std::int64_t tuned =
        count_elements(forecaster_.decoder(scenario_.dtype()).tuned_parameters());
    const std::size_t saved =
        tuned * size_of(run.save_dtype.value_or(has_adapter(run) ? DType::fp32 : source));
    plan_.disk_bytes = download + saved;
    line("disk", fmt::format("{} for the saved {}{}", format_bytes(saved),
                             has_adapter(run) ? "adapter" : "model",
                             downloads ? fmt::format(", and {} for the weights that it starts from",
                                                     format_bytes(download))
                                       : ""));
    constexpr std::int64_t kRowOfWeights = 64;  // all of them as one matrix, which is near enough
    plan_.checkpoint_bytes = checkpoint_bytes({tuned / kRowOfWeights, kRowOfWeights},
                                              scenario_.dtype(), scenario_.optimizer, run.update);
    line("", fmt::format("{} for each checkpoint", format_bytes(*plan_.checkpoint_bytes)));
  }

  const PlanOptions& options_;
  fs::path folder_;
  Forecaster& forecaster_;
  Scenario scenario_;
  Forecast forecast_;
  RunPlan plan_;
};

}  // namespace

RunPlan plan_run(const PlanOptions& options, const Log& log) {
  const TrainOptions& run = options.train;
  const JobOptions& job = run.job;
  check_train_options(run);
  check_machine(options);
  const std::optional<Plan> given = read_plan_flag(run);
  Stop stop(job.should_stop);
  const fs::path folder = fetch_text_files(job.model, stop, log);
  const Recipe recipe = recipe_of(job, &run);
  Forecaster forecaster(with_loss(read_tuned_config(folder, recipe, log), &run));
  const std::int64_t max_length = forecaster.max_length(job);
  RONDO_CHECK(
      !data_of(job).empty() || can_imagine_rows(job.batch_size, max_length),
      "--batch-size {} and --max-length {} make too large a step. Lower one, or give --data.",
      job.batch_size, max_length);

  JobOptions dated = job;
  if (!dated.read.template_time) dated.read.template_time = std::time(nullptr);
  const TrainingData data = read_training_data(
      run, {text_folder_of(folder, recipe), forecaster.config(), dated, log, stop});
  std::vector<Workload> workloads = {
      training_on(data.train.size() > 0 ? &data.train : nullptr, run)};
  if (data.eval) workloads.push_back({&*data.eval});
  const std::size_t data_bytes =
      data.train.bytes_in_memory() + (data.eval ? data.eval->bytes_in_memory() : 0);

  Hardware hardware = hardware_of(options, data_bytes);
  if (job.runtime.fp16_accumulation && hardware.kind == DeviceKind::cpu)
    say(log.warning, "{}", kNoFp16AccumulationOnCpu);
  const bool uses_mpi =
      hardware.kind == DeviceKind::cpu || run.hosts.collectives == Collectives::mpi;
  if (std::size_t& memory = hardware.machine.device_memory; !uses_mpi && options.hosts > 1)
    memory -=
        std::min(memory - 1, kNcclLanes * Link::lane_bytes(run.hosts.bucket_size, options.hosts));
  RunPlan plan = Reporter(options, folder, forecaster,
                          {job,
                           hardware,
                           run.update,
                           given,
                           workloads,
                           choose_optimizer(run),
                           {0, std::vector(options.hosts, 1)},
                           uses_mpi ? run.hosts.bucket_size : 0})
                     .run();
  if (run.save_plan.empty()) return plan;
  RONDO_CHECK(plan.plan.fused, "there is no plan for --save-plan, as the run does not fit.\n{}",
              plan.text);
  save_plan(plan.plan, run.save_plan);
  return plan;
}

}  // namespace rondo
