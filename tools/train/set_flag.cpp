#include "rondo/tools/train/set_flag.h"

#include "rondo/tools/train/flag_values.h"

namespace rondo {
namespace {

constexpr Name<bool> kSwitchNames[] = {{"true", true}, {"false", false}};

struct Given {
  std::string flag;
  std::string text;

  std::int64_t count() const { return read_number<std::int64_t>(flag, text); }
  double number() const { return read_number<double>(flag, text); }
  std::size_t size() const { return read_size(flag, text); }
  bool is_on() const { return read_choice(flag, kSwitchNames, text); }
};

struct Flag {
  std::string_view name;
  void (*set)(TrainOptions& run, const Given& given);
};

void set_optimizer_option(TrainOptions& run, const Given& given) {
  run.optimizer_options[given.flag.substr(2)] = given.text;
}

#define SETS(assignment) [](TrainOptions& run, const Given& given) { assignment; }

constexpr Flag kFlags[] = {
    {"data", SETS(run.job.data = given.text; run.job.rows = {})},
    {"eval-data", SETS(run.eval_data = given.text; run.eval_rows = {})},
    {"train-on", SETS(run.job.train_on = read_choice(given.flag, kTrainOnNames, given.text))},
    {"max-length", SETS(run.job.max_length = given.count())},
    {"devices", SETS(run.job.runtime.devices = given.text)},
    {"device-memory", SETS(run.job.runtime.device_memory = given.size())},
    {"dtype", SETS(run.job.dtype = read_choice(given.flag, kDTypeNames, given.text))},
    {"fp16-accumulation", SETS(run.job.runtime.fp16_accumulation = given.is_on())},
    {"batch-size", SETS(run.job.batch_size = given.count())},
    {"micro-batch-tokens", SETS(run.job.micro_batch_tokens = given.count())},
    {"micro-batches", SETS(run.job.micro_batches = read_number<int>(given.flag, given.text))},
    {"threads", SETS(run.job.runtime.threads = read_number<std::uint16_t>(given.flag, given.text))},
    {"ram", SETS(run.job.runtime.ram = given.size())},
    {"host-memory",
     SETS(run.job.runtime.host_memory = read_choice(given.flag, kHostMemoryNames, given.text))},
    {"pinned-limit", SETS(run.job.runtime.pinned_limit = given.size())},
    {"trace", SETS(run.job.runtime.trace = given.text)},
    {"out", SETS(run.out = given.text)},
    {"overwrite", SETS(run.overwrite = given.is_on())},
    {"steps", SETS(run.steps = given.count())},
    {"epochs", SETS(run.epochs = given.number())},
    {"no-shuffle", SETS(run.shuffle = !given.is_on())},
    {"seed", SETS(run.seed = read_number<std::uint64_t>(given.flag, given.text))},
    {"from-scratch", SETS(run.from_scratch = given.is_on())},
    {"save-dtype", SETS(run.save_dtype = read_choice(given.flag, kDTypeNames, given.text))},
    {"plan", SETS(run.plan = given.text)},
    {"save-plan", SETS(run.save_plan = given.text)},
    {"timings", SETS(run.timings = given.is_on())},
    {"optimizer", SETS(run.optimizer = given.text)},
    {"moments", set_optimizer_option},
    {"beta1", set_optimizer_option},
    {"beta2", set_optimizer_option},
    {"eps", set_optimizer_option},
    {"momentum", set_optimizer_option},
    {"optimizer-option",
     [](TrainOptions& run, const Given& given) {
       const std::size_t equals = given.text.find('=');
       RONDO_CHECK(equals != std::string::npos, "{} is '{}': expected NAME=VALUE", given.flag,
                   given.text);
       run.optimizer_options[given.text.substr(0, equals)] = given.text.substr(equals + 1);
     }},
    {"weight-decay",
     [](TrainOptions& run, const Given& given) {
       run.weight_decay = given.number();
       run.optimizer_options["weight_decay"] = fmt::format("{}", run.weight_decay);
     }},
    {"update", SETS(run.update = read_choice(given.flag, kUpdateNames, given.text))},
    {"lr", SETS(run.lr = given.number())},
    {"schedule", SETS(run.schedule = read_choice(given.flag, kDecayNames, given.text))},
    {"warmup-steps", SETS(run.warmup_steps = given.count())},
    {"clip-norm", SETS(run.clip_norm = given.number())},
    {"loss-scale", SETS(run.loss_scale = given.number())},
};

#undef SETS

}  // namespace

void set_flag(TrainOptions& options, const std::string& name, const std::string& value) {
  std::string known;
  for (const Flag& flag : kFlags) {
    if (flag.name == name) return flag.set(options, {"--" + name, value});
    known += fmt::format("{}{}", known.empty() ? "" : ", ", flag.name);
  }
  fail("there is no option '{}'. The options are: {}.", name, known);
}

}  // namespace rondo
