#include "rondo/tools/train/check_options.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/optimizer_choice.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr double kLargestWeight = 1000;

void check_saves_and_evaluations(const TrainOptions& options) {
  RONDO_CHECK(options.eval_fraction >= 0 && options.eval_fraction < 1,
              "--eval-fraction must be at least 0 and below 1, such as 0.05");
  RONDO_CHECK(options.eval_fraction == 0 || eval_data_of(options).empty(),
              "give --eval-data or --eval-fraction, not both");
  RONDO_CHECK(options.eval_every.value_or(0) >= 0, "--eval-every must be 0 or more");
  RONDO_CHECK(has_eval_data(options) || (options.eval_every.value_or(0) == 0 && !options.keep_best),
              "{} needs --eval-data or --eval-fraction",
              options.keep_best ? "--keep-best" : "--eval-every");
  RONDO_CHECK(options.save_every >= 0, "--save-every must be 0 or more");
  RONDO_CHECK(options.save_minutes >= 0 && std::isfinite(options.save_minutes),
              "--save-minutes must be 0 or more");
  RONDO_CHECK(options.keep.value_or(1) >= 1 && options.keep.value_or(1) <= INT32_MAX,
              "--keep must be at least 1");
  RONDO_CHECK(options.resume || !options.allow_changes, "--allow-changes needs --resume");
}

void check_loss_options(const TrainOptions& options) {
  const bool is_dpo = options.loss == LossKind::dpo;
  RONDO_CHECK(is_dpo || !options.beta, "--beta needs --loss dpo. Adam's are --beta1 and --beta2.");
  RONDO_CHECK(beta_of(options) > 0 && beta_of(options) <= 1e6,
              "--beta must be above 0, such as 0.1");
  if (!is_dpo) return;
  check_pair_options(options.job);
  RONDO_CHECK(options.router_aux_loss_coef == 0,
              "--loss dpo does not go with --router-aux-loss-coef");
}

void check_save_plan(const TrainOptions& options) {
  const fs::path& file = options.save_plan;
  std::error_code error;
  const fs::path folder = fs::absolute(file).parent_path();
  const bool is_in_run =
      !options.out.empty() && fs::weakly_canonical(folder / "", error) ==
                                  fs::weakly_canonical(fs::absolute(options.out) / "", error);
  RONDO_CHECK(is_in_run || fs::is_directory(folder, error),
              "{} is not a folder. Check the path given to --save-plan.", folder.string());
  if (!fs::exists(file, error)) return;
  try {
    RONDO_CHECK(fs::is_regular_file(file), "it is no plain file");
    load_plan(file);
  } catch (const InputError&) {
    fail(
        "{} already exists and is not a plan, so it will not be overwritten. Choose another "
        "--save-plan.",
        file.string());
  }
}

}  // namespace

void check_exists(const char* flag, const fs::path& file) {
  RONDO_CHECK(!file.empty(), "{} is missing", flag);
  std::error_code error;
  RONDO_CHECK(fs::exists(file, error), "{}: {}. Check the path given to {}.", file.string(),
              error ? error.message() : "no such file", flag);
}

void check_exists(const DataSource& source) {
  const char* flag = source.flag.c_str();
  RONDO_CHECK(source.rows.empty() || source.file.empty(),
              "give {} as a file or as rows in memory, not both", flag);
  std::vector<WeightedData> parts = {{source.file, source.weight}};
  parts.insert(parts.end(), source.more.begin(), source.more.end());
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    RONDO_CHECK(
        part->weight > 0 && part->weight <= kLargestWeight,
        "{} {} has the weight {}. It is how often an epoch passes over the data, so it must "
        "be above 0, and at most {}.",
        flag, part->path.string(), part->weight, kLargestWeight);
    if (part == parts.begin() && !source.rows.empty()) continue;
    if (!is_glob(part->path)) check_exists(flag, part->path);
    RONDO_CHECK(std::ranges::count(parts, part->path, &WeightedData::path) == 1,
                "{0} {1} is given twice. To train on it twice an epoch, give {0} {1}:2.", flag,
                part->path.string());
  }
}

void check_job_options(const JobOptions& options) {
  RONDO_CHECK(!options.model.empty(), "--model is missing");
  RONDO_CHECK(options.batch_size > 0, "--batch-size must be at least 1");
  RONDO_CHECK(options.max_length.value_or(2) >= 2, "--max-length must be at least 2");
  RONDO_CHECK(options.micro_batch_tokens.value_or(1) > 0,
              "--micro-batch-tokens must be at least 1");
  RONDO_CHECK(options.micro_batches.value_or(1) > 0, "--micro-batches must be at least 1");
  RONDO_CHECK(!options.micro_batch_tokens || !options.micro_batches,
              "give --micro-batch-tokens or --micro-batches, not both");
  RONDO_CHECK(
      !options.runtime.fp16_accumulation || options.dtype == DType::fp16,
      "--fp16-accumulation needs --dtype fp16: cards sum no other dtype's products in fp16");
  check_recipe(recipe_of(options, nullptr));
  if (!options.data.empty()) check_exists(data_of(options));
  if (!options.read.chat_template.empty())
    check_exists("--chat-template", options.read.chat_template);
}

void check_pair_options(const JobOptions& options) {
  RONDO_CHECK(
      options.train_on == TrainOn::assistant && !options.read.split_turns,
      "--loss dpo compares just the two answers, so leave out --train-on and --split-turns");
}

void check_train_options(const TrainOptions& options) {
  const auto check_amount = [](const char* flag, double amount) {
    RONDO_CHECK(std::isfinite(amount) && amount >= 0, "{} must be 0 or more, not {}", flag, amount);
  };
  check_amount("--lr", options.lr.value_or(0));
  check_amount("--weight-decay", options.weight_decay);
  check_amount("--router-aux-loss-coef", options.router_aux_loss_coef);
  check_amount("--clip-norm", options.clip_norm);
  check_amount("--warmup-steps", static_cast<double>(options.warmup_steps.value_or(0)));
  RONDO_CHECK(!options.steps || !options.epochs, "give --steps or --epochs, not both");
  RONDO_CHECK(options.steps.value_or(1) > 0, "--steps must be at least 1");
  RONDO_CHECK(options.epochs.value_or(1) > 0 && options.epochs.value_or(1) <= 1e6,
              "--epochs must be above 0, and at most a million");
  RONDO_CHECK(!options.loss_scale || options.job.dtype == DType::fp16,
              "--loss-scale needs --dtype fp16");
  RONDO_CHECK(options.loss_scale.value_or(1) >= 1 && options.loss_scale.value_or(1) <= 0x1p64,
              "--loss-scale must be from 1 to 2^64");
  RONDO_CHECK(is_compute_dtype(options.save_dtype.value_or(DType::fp32)),
              "--save-dtype must be bf16, fp16 or fp32");
  choose_optimizer(options);
  check_loss_options(options);
  check_hosts_options(options.hosts);
  check_saves_and_evaluations(options);
  check_job_options(options.job);
  check_recipe(recipe_of(options.job, &options));
  if (!options.eval_data.empty()) check_exists(eval_data_of(options));
  if (!options.plan.empty()) check_exists("--plan", options.plan);
  if (!options.save_plan.empty()) check_save_plan(options);
}

}  // namespace rondo
