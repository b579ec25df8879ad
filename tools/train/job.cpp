#include "rondo/tools/train/job.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/say.h"
#include "rondo/models/balancing.h"
#include "rondo/optim/rules.h"
#include "rondo/runtime/hosts/all_masters.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tools/train/advice.h"
#include "rondo/tools/train/drawing.h"
#include "rondo/tools/train/optimizer_choice.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

std::int64_t count_all_labels(std::span<const Row> rows) {
  std::int64_t count = 0;
  for (const Row& row : rows) count += count_labels(row);
  return count;
}

// Until the data has been read.
Scenario scenario_of(const JobOptions& options, const TrainOptions* training,
                     const Membership& member) {
  Scenario scenario{options, this_machine(options.runtime, options.dtype)};
  if (!options.read.template_time) scenario.job.read.template_time = std::time(nullptr);
  scenario.workloads = {{nullptr, training != nullptr}};
  if (training == nullptr) return scenario;
  scenario.share = member.share;
  scenario.bucket_bytes = member.bucket_bytes;
  scenario.update = training->update;
  scenario.optimizer = choose_optimizer(*training);
  scenario.plan = read_plan_flag(*training);
  return scenario;
}

}  // namespace

std::optional<Plan> read_plan_flag(const TrainOptions& options) {
  return options.plan.empty() ? std::nullopt : std::optional(load_plan(options.plan));
}

PipelineOptions pipeline_options(const TrainOptions* training, std::optional<Plan> plan) {
  if (training == nullptr) return {};
  PipelineOptions options{.update = training->update,
                          .run = {.plan = std::move(plan)},
                          .seed = training->seed,
                          .keep_timings = training->timings};
  if (training->loss_scale) options.loss_scaler = LossScaler({.init_scale = *training->loss_scale});
  return options;
}

std::size_t device_peak(Pipeline& pipeline) {
  std::size_t peak = 0;
  for (const auto& device : scheduler_of(pipeline).workers().devices())
    peak = std::max(peak, device->peak_bytes());
  return peak;
}

Workload training_on(const Dataset* data, const TrainOptions& options) {
  return {data, true, options.shuffle ? std::optional(options.seed) : std::nullopt, options.steps,
          options.epochs.value_or(1)};
}

double beta_of(const TrainOptions& options) { return options.beta.value_or(0.1); }

bool has_adapter(const TrainOptions& options) {
  return options.lora.rank > 0 || !options.job.adapter.empty();
}

Recipe recipe_of(const JobOptions& job, const TrainOptions* training) {
  return {.model = job.model,
          .adapter = job.adapter,
          .lora = training != nullptr ? training->lora : LoraOptions(),
          .quantize = job.quantize,
          .is_frozen = training == nullptr,
          .add_tokens = training != nullptr ? training->add_tokens : fs::path()};
}

DecoderConfig with_loss(DecoderConfig config, const TrainOptions* training) {
  config.tuning.compares_pairs = training != nullptr && training->loss == LossKind::dpo;
  config.tuning.balancing_coefficient = training != nullptr ? training->router_aux_loss_coef : 0;
  RONDO_CHECK(config.tuning.balancing_coefficient == 0 || config.blocks_with_experts() > 0,
              "--router-aux-loss-coef is for a mixture of experts, and {} is none. Leave it out.",
              training->job.model);
  return config;
}

std::string describe_tuning(const DecoderConfig& config, const Decoder& decoder) {
  if (!config.tuning.adapter && !config.tuning.uses_nf4) return {};
  std::string text = fmt::format("the weights take {}{}", format_bytes(decoder.weight_bytes()),
                                 config.tuning.uses_nf4 ? ", with the base in NF4" : "");
  if (!config.tuning.adapter) return text;
  return fmt::format("{}, {} parameters; {}", config.tuning.adapter->summary(),
                     with_commas(count_elements(decoder.tuned_parameters())), text);
}

void adopt(const LanguageModel& model, JobOptions& job) {
  RONDO_CHECK(job.model.empty() && job.map_weights.empty(),
              "the model is loaded already, so leave --model and --map-weights unset");
  RONDO_CHECK(job.dtype.value_or(model.dtype()) == model.dtype(),
              "the model was loaded in {}. For another --dtype, load it again.",
              to_string(model.dtype()));
  const Quantize quantize = model.config().tuning.uses_nf4 ? Quantize::nf4 : Quantize::none;
  std::error_code absent;
  RONDO_CHECK(job.adapter.empty() || fs::equivalent(job.adapter, model.adapter_folder(), absent),
              "the model was loaded without --adapter {}. Load it again.", job.adapter.string());
  RONDO_CHECK(job.quantize == Quantize::none || job.quantize == quantize,
              "the model was loaded without --quantize. Load it again.");
  job.model = model.folder();
  job.dtype = model.dtype();
  job.adapter.clear();
  job.quantize = quantize;
}

fs::path fetch_text_files(const std::string& model, Stop& stop, const Log& log) {
  return stop.while_downloading(
      log, [&](const Log& watched) { return resolve_model(model, HubFiles::text, watched); });
}

fs::path fetch_weights(const std::string& model, const fs::path& text_files, Stop& stop,
                       const Log& log) {
  if (std::error_code error; fs::is_directory(model, error)) return model;
  const std::string pinned =
      model.substr(0, model.find('@')) + '@' + text_files.filename().string();
  return stop.while_downloading(
      log, [&](const Log& watched) { return resolve_model(pinned, HubFiles::all, watched); });
}

Job::Job(const JobOptions& options, const TrainOptions* training, Log log,
         std::shared_ptr<LanguageModel> loaded, Membership member)
    : from_scratch_(training != nullptr && training->from_scratch),
      is_loaded_(loaded != nullptr),
      log_(std::move(log)),
      member_(std::move(member)),
      stop_(options.should_stop),
      scenario_(scenario_of(options, training, member_)),
      folder_(is_loaded_ ? loaded->folder() : fetch_text_files(options.model, stop_, log_)),
      model_(is_loaded_ ? std::move(loaded)
                        : std::make_shared<LanguageModel>(folder_, scenario_.dtype(),
                                                          recipe_of(options, training), log_)),
      forecaster_(with_loss(model_->config(), training)),
      runtime_(runtime_options()),
      pipeline_(runtime_, model_->decoder().layers(), pipeline_options(training, scenario_.plan)) {
  if (!options.map_weights.empty()) model_->map_weights(options.map_weights);
  if (member_.link) join_hosts();
  if (!is_loaded_ && !from_scratch_ && fs::is_directory(options.model))
    weights_.emplace(model_->match_weights(folder_, log_));
  say(log_.info, "model: {}, {} parameters in {}", options.model,
      with_commas(model_->parameter_count()), to_string(dtype()));
  if (const std::string tuning = describe_tuning(model_->config(), model_->decoder());
      !tuning.empty())
    say(log_.info, "{}", tuning);
}

void Job::join_hosts() {
  std::vector<Parameter> trained;
  for (const NamedParameter& named : model_->decoder().tuned_parameters())
    trained.push_back(named.parameter);
  const bool needs_whole = std::holds_alternative<AdafactorOptions>(scenario_.optimizer);
  exchange_.emplace(std::move(member_.link), Shards(trained, cluster().size(), needs_whole),
                    workers_of(runtime_)->threads());
  scheduler_of(pipeline_).join_hosts(*exchange_);
}

// A forecast adds the weights to what the program holds, which must not have them too.
void Job::discount_loaded_model() {
  if (!is_loaded_) return;
  const std::size_t weights = model_->decoder().weight_bytes();
  std::size_t& program = scenario_.hardware.program_bytes;
  program -= std::min(program, weights);
}

RuntimeOptions Job::runtime_options() {
  discount_loaded_model();
  JobOptions& job = scenario_.job;
  if (forecaster_.spare_host_memory(scenario_) == 0) {
    if (!can_imagine_rows(job.batch_size, max_length())) {
      job.batch_size = 1;
      job.max_length = default_max_length(max_length());
    }
    refuse(forecaster_.forecast(scenario_));
  }
  RuntimeOptions runtime = job.runtime;
  runtime.log = cluster().size() > 1 ? member_.own_log : log_;
  if (scenario_.hardware.kind == DeviceKind::cpu)
    runtime.device_memory = forecaster_.device_memory(scenario_);
  return runtime;
}

void Job::refuse(const Forecast& forecast) {
  std::string message =
      fmt::format("{}: {}", scenario_.job.model, shortfall(forecaster_, scenario_, forecast));
  const std::vector<Remedy> remedies = find_remedies(forecaster_, scenario_, forecast, false);
  for (std::size_t i = 0; i < remedies.size(); ++i)
    message += fmt::format(" {} with {}.", i == 0 ? "It fits" : "Or", remedies[i].change);
  if (!remedies.empty() && scenario_.workloads.front().data == nullptr) {
    message +=
        " That is if every row has --max-length tokens: `rondo plan` with --data may find that "
        "less will do.";
  }
  throw InputError(message);
}

DataContext Job::data_context() {
  return {model_->text_folder(), forecaster_.config(), scenario_.job, log_, stop_};
}

std::optional<std::string> Job::commit() const {
  if (is_loaded_ || folder_ == scenario_.job.model) return std::nullopt;
  return folder_.filename();
}

// A run stores one split, so all hosts take the finest that one of them needs.
Forecast Job::agree_on_split(Scenario& settled) {
  Forecast forecast = forecaster_.forecast(settled);
  if (!forecast.fits()) refuse(forecast);
  const std::int64_t finest = std::ranges::min(cluster().gather(forecast.split.tokens));
  if (finest == forecast.split.tokens || settled.job.micro_batch_tokens) return forecast;
  const std::int64_t wanted = forecast.wanted_tokens;
  settled.job.micro_batch_tokens = finest;
  forecast = forecaster_.forecast(settled);
  forecast.wanted_tokens = wanted;
  if (!forecast.fits()) refuse(forecast);
  return forecast;
}

Forecast Job::plan(std::vector<Workload> workloads) {
  Workers& workers = *workers_of(runtime_);
  scenario_.workloads = std::move(workloads);
  measure_host_memory(scenario_.hardware, scenario_.job.runtime.ram);
  discount_loaded_model();
  Scenario settled = scenario_;  // the devices are open, so their cap can no longer change
  settled.job.runtime.device_memory = workers.device_memory();
  Forecast forecast = agree_on_split(settled);
  split_ = forecast.split;
  scheduler_of(pipeline_).choose_to_save_attention(forecast.request.settings.saves_attention);
  std::size_t moments = 0;
  const std::vector<NamedParameter>& tuned = model_->decoder().tuned_parameters();
  for (const NamedParameter& named : tuned)
    moments += state_bytes(scenario_.optimizer, named.parameter.shape());
  scheduler_of(pipeline_).expect_optimizer(
      static_cast<double>(moments) / static_cast<double>(count_elements(tuned) * cluster().size()));
  if (forecast.rounds() > 1) run_options_.round_size = forecast.schedule.round_size;
  // A GPU's memory is reserved anyway, so a plan from measured times may use it. On CPU devices,
  // that would take host memory beyond the forecast.
  const bool keeps_plan =
      scenario_.hardware.kind == DeviceKind::cpu && forecast.surveys.front().is_complete;
  run_options_.plan = keeps_plan ? plan_of(forecast.schedule) : scenario_.plan;
  if (split_.tokens != forecast.wanted_tokens) say(log_.warning, "{}", lowered_split(forecast));

  // The runtime is shown the largest micro-batches too. It then has no need to plan again, or to
  // grow its pool, as they come up.
  std::vector<Schedule> schedules;
  for (std::size_t i = 0; i < forecast.surveys.size(); ++i) {
    const bool trains = scenario_.workloads[i].trains;
    const Batch example = forecaster_.example(forecast.surveys[i].largest, trains);
    const CallKind kind = trains ? CallKind::training : CallKind::inference;
    schedules.push_back(scheduler_of(pipeline_).plan(
        {kind, example.inputs, example.labels, model_->decoder().loss(), run_options(kind)}));
  }
  workers.pool().reserve(std::ranges::max(schedules, {}, &Schedule::host_bytes).host_bytes);

  say(log_.info, "devices: {}, with up to {} each; {} CPU threads", scenario_.hardware.name,
      format_bytes(workers.device_memory()), workers.threads().threads());
  say(log_.info, "plan: {}", summarize(plan_of(schedules.front())));
  say(log_.info, "host memory: {}", to_string(forecast.host));
  say(log_.info, "device memory: {}", to_string(forecast.device));
  if (forecast.rounds() > 1) {
    say(log_.info, "to fit in host memory, a step runs in up to {} rounds of {}", forecast.rounds(),
        count_of(forecast.schedule.round_size, "micro-batch", "es"));
  }
  if (scenario_.workloads.front().trains && scenario_.update == UpdateMode::exact) {
    if (const AsyncAdvice advice = weigh_async(forecaster_, settled, forecast); advice.pays)
      say(log_.info, "{}", advice.text);
  }
  return forecast;
}

double Job::predicted_tokens_per_second(const Forecast& forecast) {
  return predict_speed(forecaster_, scenario_, forecast).tokens_per_second;
}

void Job::load_weights(std::uint64_t seed) {
  stop_.throw_if_wanted();
  if (is_loaded_) return;
  const ThreadPool::Scope threads(workers_of(runtime_)->threads());
  if (!from_scratch_ && !weights_) {
    weights_.emplace(
        model_->match_weights(fetch_weights(scenario_.job.model, folder_, stop_, log_), log_));
  }
  model_->load(weights_ ? &*weights_ : nullptr, seed, log_);
  weights_.reset();
}

Future<double> Job::queue_gradients(std::span<const Row> rows, StepReport& report) {
  const DecoderConfig& config = forecaster_.config();
  for (const Row& row : rows) report.tokens += std::ssize(row.input_ids);
  const std::vector<Row> own = share().of(rows);
  Batch batch = pack(own, split_, count_all_labels(rows));
  if (config.tuning.balancing_coefficient > 0) {
    std::vector<double> totals = total_counts(
        batch.inputs, pipeline_.forward(ask_for_counts(batch.inputs, config)).get(), config);
    if (is_stand_in(own)) std::ranges::fill(totals, 0);
    const Balanced balanced = balance(batch.inputs, cluster().sum(totals), config);
    report.aux_loss = balanced.loss;
    batch.inputs = is_stand_in(own) ? balance(batch.inputs, {}, config).inputs : balanced.inputs;
  }
  return pipeline_.forward_backward(batch.inputs, batch.labels, model_->decoder().loss(),
                                    run_options_);
}

void Job::save(const fs::path& folder, std::optional<DType> dtype) {
  if (!exchange_) return model_->save(folder, dtype);
  read_all_masters(cluster(), exchange_->shards(), model_->decoder().tuned_parameters(),
                   [&](const WeightReader& read) { model_->save(folder, dtype, read); });
}

EvalResult Job::evaluate(const Dataset& data) {
  BatchOrder order(data, scenario_.job.batch_size, std::nullopt);
  const std::int64_t batches = order.count_batches(1);
  double sum = 0;
  Future<double> mean;
  std::int64_t label_tokens = 0;
  // Each batch is queued before the one before it is waited for.
  for (std::int64_t done = 0; done <= batches; ++done) {
    const Future<double> previous_mean = mean;
    const auto previous_label_tokens = static_cast<double>(label_tokens);
    if (done < batches) {
      if (cluster().any(stop_.is_wanted())) throw Cancelled("cancelled");
      const std::vector<Row> rows = order.next();
      label_tokens = count_all_labels(rows);
      const Batch batch = pack(share().of(rows), split_, label_tokens);
      mean = pipeline_.evaluate(batch.inputs, batch.labels, model_->decoder().loss());
    }
    if (done > 0) sum += previous_mean.get() * previous_label_tokens;
    if (log_.evaluation) log_.evaluation(done, batches);
  }
  workers_of(runtime_)->warn_once();
  const DataSummary& summary = data.summary();
  return {cluster().sum({sum}).front() / static_cast<double>(summary.label_tokens), summary.tokens,
          summary.label_tokens};
}

}  // namespace rondo
