#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/error.h"
#include "rondo/core/log.h"
#include "rondo/models/causal_lm.h"
#include "rondo/optim/schedule.h"
#include "rondo/runtime/plan.h"
#include "rondo/runtime/runtime.h"
#include "rondo/tools/train/hosts_options.h"
#include "rondo/tools/train/read_options.h"
#include "rondo/tools/train/rows.h"
#include "rondo/tools/train/train_on.h"

// What `rondo train` and `rondo eval` do. Each option is the flag of the same name, and messages
// call it that. An option that is left empty gets the default that docs/cli.md gives.

namespace rondo {

/// What is done at random to an image before it is trained on.
enum class Augment { none, crop, flip, crop_and_flip };

/// What training and evaluation share.
struct JobOptions {
  /// A Hugging Face folder, a hub id, or a ResNet's name; see docs/images.md.
  std::string model;
  std::filesystem::path data;
  TrainOn train_on = TrainOn::assistant;
  std::optional<std::int64_t> max_length;
  std::int64_t batch_size = 16;
  /// At most one of these two.
  std::optional<std::int64_t> micro_batch_tokens;
  std::optional<int> micro_batches;
  std::optional<DType> dtype;
  /// See LoadOptions.
  std::filesystem::path map_weights = {};
  /// Its log is replaced by the run's.
  RuntimeOptions runtime;
  /// In place of `data`.
  Rows rows = {};
  /// Asked on the caller's thread: after each step and each batch of an evaluation, and now and
  /// then while downloading and reading data. See `train` for what a yes does.
  std::function<bool()> should_stop = {};
  /// For an image model: the side of the square that it sees.
  std::optional<int> image_size = {};
  /// The weight of `data` or `rows`, and what is mixed with it. An evaluation ignores weights.
  double data_weight = 1;
  std::vector<WeightedData> more_data = {};
  ReadOptions read = {};
  /// See LoadOptions.
  std::filesystem::path adapter = {};
  Quantize quantize = Quantize::none;
};

/// With `dpo`, rows have `chosen` and `rejected`; see docs/preferences.md.
enum class LossKind { cross_entropy, dpo };

/// An answer's reward is beta times its log-probability's gain over the reference.
struct Rewards {
  /// The mean of the chosen answer's less the rejected one's, and how often that is above 0.
  double margin = 0;
  double accuracy = 0;
};

struct StepReport {
  /// From 1.
  std::int64_t step = 0;
  std::int64_t total_steps = 0;
  double loss = 0;
  /// Before clipping.
  double grad_norm = 0;
  double lr = 0;
  std::int64_t tokens = 0;
  double tokens_per_second = 0;
  /// An estimate, from the rate so far.
  double seconds_left = 0;
  /// The loss or the gradient was not finite, so the step was not applied.
  bool skipped = false;
  /// In fp16, what the gradient was made with.
  std::optional<double> loss_scale = {};
  /// Of an image model. Each counts as a token too.
  std::int64_t images = 0;
  /// The router's balancing loss, which `loss` has times its coefficient.
  std::optional<double> aux_loss = {};
  std::optional<Rewards> rewards = {};
};

struct EvalResult {
  /// The mean over the label tokens, or over the images.
  double loss = 0;
  std::int64_t tokens = 0;
  std::int64_t label_tokens = 0;
  /// Of an image model, in place of the tokens. The accuracy is from 0 to 1.
  std::int64_t images = 0;
  std::optional<double> accuracy = {};
  /// With these, the loss is the mean over the pairs.
  std::optional<Rewards> rewards = {};
};

struct TrainOptions {
  JobOptions job;
  /// The run's folder. It must be new or empty, unless `overwrite` or `resume` is set.
  std::filesystem::path out;
  bool overwrite = false;
  /// At most one of these two.
  std::optional<std::int64_t> steps;
  std::optional<double> epochs;
  std::optional<double> lr;
  Decay schedule = Decay::cosine;
  std::optional<std::int64_t> warmup_steps;
  /// On parameters of two or more dimensions. At its default, it applies only if the optimizer
  /// decouples its decay. A "weight_decay" in `optimizer_options` takes its place.
  double weight_decay = 0.01;
  /// 0 means no clipping.
  double clip_norm = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;
  bool from_scratch = false;
  /// Evaluated before the first step, after the last, and as `eval_every` says.
  std::filesystem::path eval_data;
  std::optional<DType> save_dtype;
  /// Called after each step, on the caller's thread.
  std::function<void(const StepReport&)> on_step;
  UpdateMode update = UpdateMode::exact;
  /// The scale that an fp16 run starts with.
  std::optional<double> loss_scale = {};
  /// Files of plan.h's: one to use in place of the planner's, and one for the last step's.
  std::filesystem::path plan = {};
  std::filesystem::path save_plan = {};
  /// Logs what each layer took in one steady step.
  bool timings = false;
  std::string optimizer = "adamw";
  /// By the names in its options struct, such as {"momentum", "0.9"} or {"moments", "int8"}.
  std::map<std::string, std::string> optimizer_options = {};
  /// In place of `eval_data`.
  Rows eval_rows = {};
  /// Called after each evaluation, with the steps taken so far, on the caller's thread.
  std::function<void(std::int64_t step, const EvalResult&)> on_eval = {};
  /// For an image model.
  std::optional<Augment> augment = {};
  /// In place of `eval_data`: the share of the data to hold out.
  double eval_fraction = 0;
  std::optional<std::int64_t> eval_every = {};
  /// Checkpoints, which need `out`; see docs/runs.md. 0 turns either kind of save off.
  std::int64_t save_every = 0;
  double save_minutes = 30;
  std::optional<std::int64_t> keep = {};
  bool keep_best = false;
  bool resume = false;
  bool allow_changes = false;
  LoraOptions lora = {};
  /// For a mixture of experts: the weight of the router's balancing loss.
  double router_aux_loss_coef = 0;
  /// Of several hosts, only the first logs, traces, and calls `on_step` and `on_eval`.
  HostsOptions hosts = {};
  LossKind loss = LossKind::cross_entropy;
  std::optional<double> beta = {};
  /// See LoadOptions.
  std::filesystem::path add_tokens = {};
};

struct TrainResult {
  std::int64_t steps = 0;
  /// How many of those were not applied.
  std::int64_t skipped_steps = 0;
  std::int64_t tokens = 0;
  /// Of the last step.
  double loss = 0;
  std::optional<double> initial_eval_loss;
  std::optional<double> eval_loss;
  /// The folder that transformers or timm loads, or with LoRA, that PEFT does.
  std::filesystem::path model;
  /// The most that any device held.
  std::size_t device_bytes = 0;
  /// `should_stop` cut short the steps or the last evaluation.
  bool cancelled = false;
  /// Of an image model.
  std::int64_t images = 0;
  std::optional<double> initial_eval_accuracy = {};
  std::optional<double> eval_accuracy = {};
  /// The step that it went on from, or 0. The counts above include the steps before that.
  std::int64_t resumed_from = 0;
  /// The newest, if there is one.
  std::filesystem::path checkpoint = {};
  /// This one's rank, and how many there were.
  int host = 0;
  int hosts = 1;
};

/// Everything that can be checked is checked before the run's folder is touched.
///
/// A stop before the first step throws Cancelled. After that, the step that is under way is
/// finished and reported, a checkpoint and the weights are saved, and the result is `cancelled`.
/// The weights go to model.stopped/, or adapter.stopped/, unless all steps were taken.
TrainResult train(const TrainOptions& options, const Log& log = {});

/// A stop throws Cancelled.
EvalResult evaluate(const JobOptions& options, const Log& log = {});

/// The same for a model in memory, which is trained in place, by a new optimizer in each call.
/// `out` may be empty, and then nothing is written. Loading has settled `model`, `dtype` and
/// `map_weights`, so leave them unset, and the adapter, `quantize` and `lora` too.
/// `from_scratch` only chooses the default learning rate.
TrainResult train(CausalLm& model, const TrainOptions& options, const Log& log = {});
EvalResult evaluate(const CausalLm& model, const JobOptions& options, const Log& log = {});

struct ExportOptions {
  /// A run's folder, or one checkpoint's.
  std::filesystem::path run;
  std::filesystem::path out;
  /// At most one of these two. Without either, the newest checkpoint.
  std::optional<std::int64_t> step = {};
  bool best = false;
  /// By default, as the run would save its model.
  std::optional<DType> save_dtype = {};
  bool overwrite = false;
};

/// What `rondo export` does: turns a checkpoint into a model folder, or an adapter's. Returns its
/// step.
std::int64_t export_checkpoint(const ExportOptions& options, const Log& log = {});

enum class GgufType { bf16, q8_0 };

struct GgufOptions {
  /// A Hugging Face folder or a hub id.
  std::string model;
  std::filesystem::path file;
  GgufType type = GgufType::bf16;
  bool overwrite = false;
  int threads = 0;
};

/// What `rondo export --gguf` does. Returns the path of the Modelfile.
std::filesystem::path export_gguf(const GgufOptions& options, const Log& log = {});

struct MergeOptions {
  /// The base: a Hugging Face folder or a hub id.
  std::string model;
  std::filesystem::path adapter;
  std::filesystem::path out;
  /// By default each tensor keeps its own.
  std::optional<DType> save_dtype = {};
  bool overwrite = false;
  int threads = 0;
};

/// What `rondo merge` does: writes a model folder with the adapter folded in.
void merge_adapter(const MergeOptions& options, const Log& log = {});

}  // namespace rondo
