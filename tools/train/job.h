#pragma once

#include <optional>

#include "rondo/models/hub/hub.h"
#include "rondo/models/language_model.h"
#include "rondo/runtime/hosts/exchange.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tools/train/check_options.h"
#include "rondo/tools/train/forecast.h"
#include "rondo/tools/train/hosts.h"
#include "rondo/tools/train/job_data.h"
#include "rondo/tools/train/stop.h"
#include "rondo/tools/train/trainer.h"

namespace rondo {

// What `train`, `eval`, `plan` and `bench` have in common.

std::optional<Plan> read_plan_flag(const TrainOptions& options);
/// `training` is null for an evaluation.
PipelineOptions pipeline_options(const TrainOptions* training, std::optional<Plan> plan);
/// The most that any of its devices has held.
std::size_t device_peak(Pipeline& pipeline);
Workload training_on(const Dataset* data, const TrainOptions& options);
double beta_of(const TrainOptions& options);
bool has_adapter(const TrainOptions& options);
/// `training` is null where nothing trains.
Recipe recipe_of(const JobOptions& job, const TrainOptions* training);
DecoderConfig with_loss(DecoderConfig config, const TrainOptions* training);
/// The adapter and the base's storage. Empty for a plain model.
std::string describe_tuning(const DecoderConfig& config, const Decoder& decoder);
/// Fills in what loading has settled.
void adopt(const LanguageModel& model, JobOptions& job);
std::filesystem::path fetch_text_files(const std::string& model, Stop& stop, const Log& log);
/// Those that go with `text_files`, though a branch on the hub may have moved since.
std::filesystem::path fetch_weights(const std::string& model,
                                    const std::filesystem::path& text_files, Stop& stop,
                                    const Log& log);

/// A model on its devices, for training or evaluation. The steps are taken in the order declared:
/// the quick checks come first, and the weights, which may be a long download, last.
class Job {
 public:
  /// Reads the config, and checks that the model's state fits in host memory. `training` is null
  /// for an evaluation. A `loaded` model takes the place of the one that the options name.
  Job(const JobOptions& options, const TrainOptions* training, Log log,
      std::shared_ptr<LanguageModel> loaded = nullptr, Membership member = {});

  DataContext data_context();
  /// Settles the split, and plans for the largest micro-batch of each workload, so that none can
  /// fail to fit later. Throws, saying what would fit, if the run does not.
  Forecast plan(std::vector<Workload> workloads);
  double predicted_tokens_per_second(const Forecast& forecast);
  void load_weights(std::uint64_t seed);

  /// For this host's share of the rows. Notes the size and the balancing loss of them all.
  Future<double> queue_gradients(std::span<const Row> rows, StepReport& report);
  EvalResult evaluate(const Dataset& data);

  /// A collective. Only the lead writes.
  void save(const std::filesystem::path& folder, std::optional<DType> dtype);

  Cluster& cluster() const { return member_.cluster; }
  const Share& share() const { return scenario_.share; }
  LanguageModel& model() { return *model_; }
  Stop& stop() { return stop_; }
  Pipeline& pipeline() { return pipeline_; }
  /// With the defaults that depend on the day filled in.
  const JobOptions& options() const { return scenario_.job; }
  RunOptions run_options(CallKind kind) const {
    return kind == CallKind::training ? run_options_ : RunOptions{.plan = scenario_.plan};
  }
  const Split& split() const { return split_; }
  DType dtype() const { return scenario_.dtype(); }
  std::int64_t max_length() const { return forecaster_.max_length(scenario_.job); }
  /// Where the model came from the hub.
  std::optional<std::string> commit() const;

 private:
  void discount_loaded_model();
  RuntimeOptions runtime_options();
  void join_hosts();
  Forecast agree_on_split(Scenario& settled);
  [[noreturn]] void refuse(const Forecast& forecast);

  bool from_scratch_;
  bool is_loaded_;
  Log log_;
  Membership member_;
  Stop stop_;
  Scenario scenario_;
  std::filesystem::path folder_;
  std::shared_ptr<LanguageModel> model_;
  Forecaster forecaster_;
  Split split_;
  RunOptions run_options_;
  Runtime runtime_;
  std::optional<Exchange> exchange_;
  Pipeline pipeline_;
  std::optional<StoredWeights> weights_;
};

}  // namespace rondo
