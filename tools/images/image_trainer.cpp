#include "rondo/tools/images/image_trainer.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/say.h"
#include "rondo/core/system.h"
#include "rondo/kernels/ops.h"
#include "rondo/optim/rules.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tools/images/classifier.h"
#include "rondo/tools/train/drawing.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/optimizer_choice.h"
#include "rondo/tools/train/resume.h"
#include "rondo/tools/train/run.h"
#include "rondo/tools/train/run_folder.h"
#include "rondo/tools/train/run_settings.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;

// A trained ResNet needs a far higher rate than a trained language model.
constexpr double kScratchRateOverFineTuning = 3;
// One is being made, one is being handed over, and one is the example for the planner.
constexpr double kBatchesInMemory = 3;

// The mean over the batch's images, however unevenly they are split.
class BatchMeanLoss final : public Loss {
 public:
  Tensor forward(const Value& logits, const Value& labels) const override {
    const Tensor sum =
        cross_entropy(logits.tensor(), labels["classes"].tensor(), {.reduction = Reduction::sum});
    return sum / static_cast<double>(labels["images"].integer());
  }
};

void check_image_options(const JobOptions& job) {
  const auto refuse = [&](bool is_given, const char* flag, const char* instead) {
    RONDO_CHECK(!is_given, "{} is for language models, and {} is an image model. {}.", flag,
                job.model, instead);
  };
  refuse(job.max_length.has_value(), "--max-length", "Use --image-size");
  refuse(job.micro_batch_tokens.has_value(), "--micro-batch-tokens", "Use --micro-batches");
  refuse(job.train_on != JobOptions().train_on, "--train-on", "Leave it out");
  refuse(!job.map_weights.empty(), "--map-weights", "Leave it out");
  refuse(!job.adapter.empty(), "--adapter", "Leave it out");
  refuse(job.quantize != Quantize::none, "--quantize", "Leave it out");
  refuse(!job.rows.empty(), "--data as rows in memory", "Give a path");
  refuse(!job.more_data.empty() || job.data_weight != 1, "--data with a weight, or repeated,",
         "Give one folder");
  const ReadOptions& read = job.read;
  refuse(read.skip_bad_rows || read.split_turns || !read.columns.empty() ||
             !read.encoding.empty() || !read.chat_template.empty() || !read.template_args.empty() ||
             read.data_format != DataFormat::automatic || read.document != Document::paragraph,
         "a flag for reading rows, such as --column or --skip-bad-rows,", "Leave it out");
  RONDO_CHECK(job.image_size.value_or(1) >= 1 && job.image_size.value_or(1) <= kLargestImageSide,
              "--image-size must be from 1 to {}", kLargestImageSide);
  check_exists("--data", job.data);
}

RuntimeOptions with_log(RuntimeOptions options, const Log& log) {
  options.log = log;
  return options;
}

std::string to_string(const ImageSet& set) {
  return fmt::format("{}, {} of {}, in {}", set.origin.string(), count_of(set.size(), "image"),
                     set.is_uniform
                         ? fmt::format("{} x {}", set.image_size.width, set.image_size.height)
                         : "several sizes",
                     count_of(std::ssize(set.classes), "class", "es"));
}

// Adds up the images' losses, in double, and counts those whose first largest logit is right.
struct Score {
  void add(const MicroBatches& logits, const MicroBatches& labels) {
    for (std::size_t piece = 0; piece < logits.size(); ++piece) {
      const Tensor rows = logits[piece].tensor().to(DType::fp32);
      const float* row = rows.elements<float>().data();
      for (const std::int32_t label : labels[piece]["classes"].tensor().elements<std::int32_t>()) {
        const float* end = row + rows.size(1);
        const float* best = std::max_element(row, end);
        double sum = 0;
        for (const float* logit = row; logit < end; ++logit)
          sum += std::exp(double{*logit} - *best);
        loss += std::log(sum) + *best - row[label];
        right += best - row == label ? 1 : 0;
        row = end;
      }
    }
  }

  double loss = 0;
  double right = 0;
};

// An image model on its devices. As in Job, the steps are taken in the order declared: the quick
// checks first, and the weights last.
class ImageJob {
 public:
  /// `training` is null for an evaluation.
  ImageJob(const JobOptions& options, const TrainOptions* training, const Log& log)
      : options_(options),
        training_(training),
        log_(log),
        stop_(options.should_stop),
        plan_(training != nullptr ? read_plan_flag(*training) : std::nullopt),
        runtime_(with_log(options.runtime, log)),
        workers_(*workers_of(runtime_)),
        scope_(workers_.threads()),
        source_(options.model, log, stop_) {}

  ImageSet read(const fs::path& path, DataSplit split) {
    ImageSet set = read_images(path, split, log_, [&] { stop_.throw_if_wanted(); });
    say(log_.info, "data: {}", to_string(set));
    return set;
  }

  void load(const ImageSet& data) {
    stop_.throw_if_wanted();
    model_.emplace(load_classifier(source_, data, options_, training_, dtype(), log_, stop_));
    pipeline_.emplace(runtime_, model_->net.layers(), pipeline_options(training_, plan_));
    const Preprocessing& how = model_->preprocessing;
    say(log_.info, "model: {}, {} parameters in {}{}, for images of {} x {}", options_.model,
        with_commas(parameter_count()), rondo::to_string(dtype()),
        source_.is_blank ? ", with random weights" : "", how.size.width, how.size.height);
  }

  Batches batches(const ImageSet& set, BatchOptions options = {}) const {
    options.batch_size = std::min(options_.batch_size, set.size());
    options.micro_batches = options_.micro_batches.value_or(1);
    return {set, model_->preprocessing, options, workers_.threads()};
  }

  /// Throws, before the run has begun, unless the largest batch fits the devices and the host.
  Schedule plan(const Batches& batches, bool trains) {
    const Preprocessing& how = model_->preprocessing;
    double bytes = kBatchesInMemory * static_cast<double>(batches.largest()) *
                   static_cast<double>(how.size.area() * how.channels() * sizeof(float));
    check_host_memory(bytes);
    if (trains) bytes += expect_optimizer();
    const ImageBatch example = batches.example();
    CallRequest request{CallKind::inference, example.inputs};
    request.options.plan = plan_;
    request.returns_outputs = !trains;
    if (trains) {
      request.kind = CallKind::training;
      request.labels = example.labels;
      request.loss = loss_;
    }
    Schedule schedule;
    try {
      schedule = scheduler_of(*pipeline_).plan(request);
    } catch (const LayerTooLarge& error) {
      fail("{}. Raise --device-memory or --micro-batches, or lower --batch-size or --image-size.",
           error.what());
    }
    bytes += static_cast<double>(schedule.host_bytes);
    if (workers_.devices()[0]->kind() == DeviceKind::cpu) {
      const Stage largest = std::ranges::max(schedule.stages, {}, &Stage::device_bytes);
      bytes += static_cast<double>(largest.device_bytes * workers_.devices().size());
    }
    check_host_memory(bytes);
    return schedule;
  }

  void describe(const Schedule& schedule) const {
    say(log_.info, "devices: {}, with up to {} each; {} CPU threads",
        this_machine(options_.runtime, dtype()).name, format_bytes(workers_.device_memory()),
        workers_.threads().threads());
    say(log_.info, "plan: {}", summarize(plan_of(schedule)));
    if (options_.micro_batches.value_or(1) == 1 && workers_.devices().size() > 1) {
      say(log_.info,
          "with one micro-batch, devices take turns. Raise --micro-batches, and --batch-size with "
          "it, to keep them all busy.");
    }
  }

  Trainee trainee(Batches& batches) {
    return {*pipeline_,
            model_->net.named_parameters(),
            dtype(),
            stop_,
            [this, &batches](StepReport& report) {
              ImageBatch batch;
              try {
                batch = batches.next();
              } catch (const InputError& error) {
                throw UnreadableBatch(error.what());
              }
              report.tokens = report.images = batch.images;
              return pipeline_->forward_backward(batch.inputs, batch.labels, loss_);
            },
            [&batches](std::int64_t count) { batches.skip(count); },
            model_->net.named_buffers()};
  }

  EvalResult evaluate(const ImageSet& set) {
    Batches all = batches(set);
    Score score;
    std::optional<std::pair<Outputs, MicroBatches>> queued;
    // Each batch is queued before the one before it is waited for.
    for (std::int64_t done = 0; done <= all.per_epoch(); ++done) {
      const auto previous = std::exchange(queued, std::nullopt);
      if (done < all.per_epoch()) {
        stop_.throw_if_wanted();
        const ImageBatch batch = all.next();
        queued.emplace(pipeline_->forward(batch.inputs), batch.labels);
      }
      if (previous) score.add(previous->first.get(), previous->second);
      if (log_.evaluation) log_.evaluation(done, all.per_epoch());
    }
    workers_.warn_once();
    const auto count = static_cast<double>(set.size());
    return {.loss = score.loss / count, .images = set.size(), .accuracy = score.right / count};
  }

  // Without the head, which may be new and random.
  std::string checksum_of_body() {
    std::vector<Parameter> body;
    for (const auto& [name, parameter] : model_->net.named_parameters()) {
      if (!name.starts_with("fc.")) body.push_back(parameter);
    }
    return checksum_of_weights(*pipeline_, body);
  }

  const Classifier& model() const { return *model_; }
  DType dtype() const { return options_.dtype.value_or(runtime_.default_dtype()); }

 private:
  std::int64_t parameter_count() const {
    std::int64_t count = 0;
    for (const Parameter& parameter : model_->net.parameters()) count += numel(parameter.shape());
    return count;
  }

  // Returns the bytes that training adds to the weights: at most two fp32 arrays, and the moments.
  double expect_optimizer() {
    const AnyOptions optimizer = choose_optimizer(*training_);
    double moments = 0;
    for (const Parameter& parameter : model_->net.parameters())
      moments += static_cast<double>(state_bytes(optimizer, parameter.shape()));
    const auto count = static_cast<double>(parameter_count());
    scheduler_of(*pipeline_).expect_optimizer(moments / count);
    return moments + count * sizeof(float) * (training_->update == UpdateMode::async ? 2 : 1);
  }

  void check_host_memory(double more_bytes) const {
    const std::size_t held = resident_bytes();
    std::size_t limit = held + available_host_memory();
    if (options_.runtime.ram > 0) limit = std::min(limit, options_.runtime.ram);
    const double needed = static_cast<double>(held) + more_bytes;
    RONDO_CHECK(needed <= static_cast<double>(limit),
                "{} needs at least {} of host memory here, and has {}. Lower --batch-size or "
                "--image-size, or on the CPU --device-memory.",
                options_.model, format_bytes(static_cast<std::uint64_t>(needed)),
                format_bytes(limit));
  }

  const JobOptions& options_;
  const TrainOptions* training_;
  const Log& log_;
  Stop stop_;
  std::optional<Plan> plan_;
  Runtime runtime_;
  Workers& workers_;
  ThreadPool::Scope scope_;
  ModelSource source_;
  std::shared_ptr<const Loss> loss_ = std::make_shared<BatchMeanLoss>();
  std::optional<Classifier> model_;
  std::optional<Pipeline> pipeline_;
};

// Checks the options, and fills in the defaults that differ from a language model's.
TrainOptions settle(TrainOptions options) {
  check_image_options(options.job);
  RONDO_CHECK(options.eval_rows.empty(), "an image model takes --eval-data only as a path");
  check_train_options(options);
  RONDO_CHECK(options.job.batch_size / options.job.micro_batches.value_or(1) >= 2,
              "batch norm needs at least 2 images in each micro-batch. Raise --batch-size to {}{}.",
              2 * std::int64_t{options.job.micro_batches.value_or(1)},
              options.job.micro_batches.value_or(1) > 1 ? ", or lower --micro-batches" : "");
  options.from_scratch |= resnet_config(options.job.model).has_value();
  if (!options.lr && !options.from_scratch) {
    TrainOptions anew = options;
    anew.from_scratch = true;
    AnyOptions optimizer = choose_optimizer(anew);
    const double lr = *find_number(optimizer, "lr") / kScratchRateOverFineTuning;
    options.lr = std::round(lr * 1e6) / 1e6;  // not 0.00019999999999999998
  }
  return options;
}

}  // namespace

bool is_image_job(const JobOptions& options) {
  const fs::path model = options.model;
  std::error_code error;
  if (resnet_config(options.model)) return true;
  if (!fs::exists(model, error)) {
    const bool is_mistyped_name = options.model.starts_with("resnet") && !model.has_parent_path();
    return is_mistyped_name || options.model.starts_with("timm/") ||
           looks_like_images(options.data);
  }
  try {
    if (!fs::is_directory(model, error))
      return fs::is_regular_file(model, error) &&
             SafetensorsReader::open_file(model).find("conv1.weight") != nullptr;
    if (fs::exists(model / "config.json", error)) {
      const Json config = read_json_object(model / "config.json");
      if (config.contains("model_type")) return config["model_type"] == "resnet";
      if (config.contains("architecture") || config.contains("pretrained_cfg")) return true;
    }
    return SafetensorsReader::open_folder(model).find("conv1.weight") != nullptr;
  } catch (const InputError&) {
    return looks_like_images(options.data);  // either kind of job names the fault
  }
}

TrainResult train(const TrainOptions& given, const Log& log) {
  const TrainOptions settled = settle(given);
  RONDO_CHECK(!given.out.empty(), "--out is missing");
  RunFolder folder(settled, log);
  const TrainOptions options = with_stored_defaults(settled, folder.record());
  ImageJob job(options.job, &options, log);
  ImageSet data = job.read(options.job.data, DataSplit::train);
  RONDO_CHECK(data.classes.size() >= 2 && data.size() >= 2,
              "{} has {} in {}, and training needs two or more of each. If it is one class's "
              "folder, give the folder above it.",
              data.origin.string(), count_of(data.size(), "image"),
              count_of(std::ssize(data.classes), "class", "es"));
  std::optional<ImageSet> test;
  if (!options.eval_data.empty()) test = job.read(options.eval_data, DataSplit::test);
  if (options.eval_fraction > 0) {
    test = hold_out(data, options.eval_fraction);
    RONDO_CHECK(data.size() >= 2, "--eval-fraction leaves one image to train on. Lower it.");
    say(log.info, "{} of them are held out", with_commas(test->size()));
  }
  if (!test && data.has_both_splits)
    say(log.info, "to evaluate on the test split, add --eval-data {}", options.job.data.string());
  job.load(data);
  const Classifier& model = job.model();
  model.adopt_labels(data, log);
  if (test) model.adopt_labels(*test, log);

  // IDX files hold digits and letters, which must not be mirrored.
  const Augment augment =
      options.augment.value_or(data.format == Format::idx ? Augment::none : Augment::crop_and_flip);
  Batches batches = job.batches(
      data, {.trains = true, .shuffle = options.shuffle, .augment = augment, .seed = options.seed});
  if (test) job.plan(job.batches(*test), /*trains=*/false);
  job.describe(job.plan(batches, /*trains=*/true));
  const LrSchedule schedule = make_schedule(
      options, options.steps.value_or(batches_in(options.epochs.value_or(1), batches.per_epoch())));
  const int micro_batches = options.job.micro_batches.value_or(1);
  say(log.info, "training: {} of {}, {}, augmentation {}, seed {}",
      count_of(schedule.total_steps, "step"), count_of(options.job.batch_size, "image"),
      count_of(micro_batches, "micro-batch", "es"), name_in(kAugmentNames, augment), options.seed);
  describe_optimizer(options, schedule, log);

  Run run{job.trainee(batches), schedule, settings_of(options, job.dtype(), schedule)};
  run.settings["image_size"] = {model.preprocessing.size.height, model.preprocessing.size.width};
  run.settings["augment"] = name_in(kAugmentNames, augment);
  run.settings["micro_batches"] = micro_batches;
  if (test) run.evaluate = [&] { return job.evaluate(*test); };
  const std::size_t parameters = run.trainee.parameters.size();
  run.identity = {
      {"model", {{"parameter tensors", parameters}, {"classes", model.net.config().num_classes}}},
      {"data", {{"images", data.size()}, {"checksum", checksum_of(data)}}}};
  run.load = [&] { return options.from_scratch ? "" : job.checksum_of_body(); };
  const DType save_dtype = options.save_dtype.value_or(DType::fp32);
  run.save = [&](const fs::path& to) { model.save(to, save_dtype); };
  run.write_model_files = [&](const fs::path& to) {
    write_model_card(to, model.net.config(), model.classes, model.preprocessing);
  };
  run.saved_dtypes = [&] { return std::vector(parameters, save_dtype); };
  return conduct(std::move(run), folder, options, log);
}

EvalResult evaluate(const JobOptions& options, const Log& log) {
  check_image_options(options);
  check_job_options(options);
  ImageJob job(options, nullptr, log);
  ImageSet data = job.read(options.data, DataSplit::test);
  job.load(data);
  if (resnet_config(options.model)) {
    say(log.warning, "{} has not been trained. Give a run's model folder, or a hub id.",
        options.model);
  }
  job.model().adopt_labels(data, log);
  job.describe(job.plan(job.batches(data), /*trains=*/false));
  return checked(job.evaluate(data), job.dtype());
}

}  // namespace rondo::images
