#include "rondo/tools/train/run_settings.h"

#include "rondo/core/say.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/optimizer_choice.h"

namespace rondo {
namespace {

constexpr std::int64_t kWarmupPercent = 3;
constexpr std::int64_t kEvalInterval = 500;

void warn_of_slips(const LrSchedule& schedule, const AnyOptions& optimizer, const Log& log) {
  if (schedule.warmup_steps >= schedule.total_steps) {
    say(log.warning, "--warmup-steps {} lasts the whole run of {} steps, so --lr is never reached",
        schedule.warmup_steps, schedule.total_steps);
  }
  if (schedule.lr >= 1 && !std::holds_alternative<AdadeltaOptions>(optimizer))
    say(log.warning, "--lr {} is very large. Is a minus sign missing?", schedule.lr);
}

Json json_of(const Field& field) {
  if (double* const* number = std::get_if<double*>(&field.value)) return **number;
  if (bool* const* flag = std::get_if<bool*>(&field.value)) return **flag;
  return to_string(field);
}

}  // namespace

LrSchedule make_schedule(const TrainOptions& options, std::int64_t steps) {
  AnyOptions optimizer = choose_optimizer(options);
  const double lr = *find_number(optimizer, "lr");
  // Only its first rate counts.
  if (std::holds_alternative<RpropOptions>(optimizer)) return {lr, Decay::constant, 0, steps};
  const std::int64_t warmup =
      options.schedule == Decay::constant
          ? 0
          : steps / 100 * kWarmupPercent + steps % 100 * kWarmupPercent / 100;
  return {lr, options.schedule, options.warmup_steps.value_or(warmup), steps};
}

void describe_optimizer(const TrainOptions& options, const LrSchedule& schedule, const Log& log) {
  AnyOptions optimizer = choose_optimizer(options);
  say(log.info,
      "optimizer: {}, {} updates, lr {}, {} schedule, {} warm-up steps, weight decay {}, clip "
      "norm {}",
      lower_name_of(optimizer), name_in(kUpdateNames, options.update), schedule.lr,
      name_in(kDecayNames, schedule.decay), schedule.warmup_steps, weight_decay_of(optimizer),
      options.clip_norm);
  std::string others;
  for (const Field& field : other_options_of(optimizer))
    others += fmt::format(" {}={}", field.name, to_string(field));
  say(log.info, "optimizer options:{}", others);
  warn_of_slips(schedule, optimizer, log);
}

std::int64_t eval_interval(const TrainOptions& options) {
  return options.eval_every.value_or(options.save_every > 0 ? options.save_every : kEvalInterval);
}

Json settings_of(const TrainOptions& options, DType dtype, const LrSchedule& schedule) {
  AnyOptions optimizer = choose_optimizer(options);
  Json settings = {{"model", options.job.model},
                   {"from_scratch", options.from_scratch},
                   {"data", options.job.data.string()},
                   {"batch_size", options.job.batch_size},
                   {"shuffle", options.shuffle},
                   {"seed", options.seed},
                   {"devices", options.job.runtime.devices},
                   {"dtype", to_string(dtype)},
                   {"steps", schedule.total_steps},
                   {"optimizer", lower_name_of(optimizer)},
                   {"update", name_in(kUpdateNames, options.update)},
                   {"lr", schedule.lr},
                   {"schedule", name_in(kDecayNames, schedule.decay)},
                   {"warmup_steps", schedule.warmup_steps},
                   {"weight_decay", weight_decay_of(optimizer)},
                   {"clip_norm", options.clip_norm}};
  for (const Field& field : other_options_of(optimizer))
    settings["optimizer_options"][std::string(field.name)] = json_of(field);
  if (dtype == DType::fp16) {
    settings["loss_scale"] = options.loss_scale.value_or(LossScalerOptions().init_scale);
    settings["fp16_accumulation"] = options.job.runtime.fp16_accumulation;
  }
  const RuntimeOptions& runtime = options.job.runtime;
  if (!options.eval_data.empty()) settings["eval_data"] = options.eval_data.string();
  if (options.eval_fraction > 0) settings["eval_fraction"] = options.eval_fraction;
  if (has_eval_data(options)) settings["eval_every"] = eval_interval(options);
  settings["save_every"] = options.save_every;
  settings["save_minutes"] = options.save_minutes;
  if (options.keep) settings["keep"] = *options.keep;
  if (options.keep_best) settings["keep_best"] = true;
  if (options.save_dtype) settings["save_dtype"] = to_string(*options.save_dtype);
  if (!options.plan.empty()) settings["plan"] = options.plan.string();
  if (runtime.device_memory > 0) settings["device_memory"] = runtime.device_memory;
  if (runtime.threads > 0) settings["threads"] = runtime.threads;
  if (runtime.ram > 0) settings["ram"] = runtime.ram;
  if (runtime.pinned_limit > 0) settings["pinned_limit"] = runtime.pinned_limit;
  if (runtime.host_memory != HostMemory::automatic)
    settings["host_memory"] = name_in(kHostMemoryNames, runtime.host_memory);
  return settings;
}

void add_tuning_settings(const TrainOptions& options, const AdapterConfig* adapter,
                         Json& settings) {
  const JobOptions& job = options.job;
  if (options.router_aux_loss_coef > 0)
    settings["router_aux_loss_coef"] = options.router_aux_loss_coef;
  if (options.loss == LossKind::dpo) settings.update({{"loss", "dpo"}, {"beta", beta_of(options)}});
  if (!options.add_tokens.empty()) settings["add_tokens"] = options.add_tokens.string();
  if (job.quantize != Quantize::none) settings["quantize"] = name_in(kQuantizeNames, job.quantize);
  if (!job.map_weights.empty()) settings["map_weights"] = job.map_weights.string();
  if (adapter == nullptr) return;
  if (!job.adapter.empty()) settings["adapter"] = job.adapter.string();
  settings["lora_rank"] = adapter->rank();
  settings["lora_alpha"] = adapter->json().value("lora_alpha", Json());
  settings["lora_dropout"] = adapter->dropout();
  if (!options.lora.targets.empty()) settings["lora_targets"] = options.lora.targets;
  if (!options.lora.train_modules.empty()) settings["train_modules"] = options.lora.train_modules;
}

void add_reading_settings(const JobOptions& job, Json& settings) {
  const ReadOptions& read = job.read;
  if (job.data_weight != 1) settings["data_weight"] = job.data_weight;
  for (const WeightedData& more : job.more_data)
    settings["more_data"].push_back(fmt::format("{}:{}", more.path.string(), more.weight));
  settings["train_on"] = name_in(kTrainOnNames, job.train_on);
  if (read.data_format != DataFormat::automatic)
    settings["data_format"] = name_in(kDataFormatNames, read.data_format);
  if (!read.encoding.empty()) settings["encoding"] = read.encoding;
  settings["document"] = name_in(kDocumentNames, read.document);
  if (!read.columns.empty()) settings["columns"] = read.columns;
  settings["skip_bad_rows"] = read.skip_bad_rows;
  if (!read.chat_template.empty()) settings["chat_template"] = read.chat_template.string();
  if (!read.template_args.empty()) settings["template_args"] = read.template_args;
  settings["template_time"] = read.template_time.value_or(0);
  settings["split_turns"] = read.split_turns;
  if (!read.use_data_cache || !read.data_cache.empty())
    settings["data_cache"] = read.use_data_cache ? read.data_cache.string() : "off";
}

}  // namespace rondo
