#include "rondo/tools/train/set_flag.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "rondo/tools/train/flag_values.h"

namespace rondo {
namespace {

constexpr Name<bool> kSwitchNames[] = {{"true", true}, {"false", false}};

struct Given : GivenFlag {
  Given(const GivenFlag& given) : GivenFlag(given) {}

  std::int64_t count() const { return read_number<std::int64_t>(flag, text); }
  double number() const { return read_number<double>(flag, text); }
  std::size_t size() const { return read_size(flag, text); }
  bool is_on() const { return read_choice(flag, kSwitchNames, text); }

  /// Separated by commas or spaces.
  std::vector<std::string> list() const {
    std::string spaced = text;
    std::ranges::replace(spaced, ',', ' ');
    std::istringstream stream(spaced);
    std::vector<std::string> items{std::istream_iterator<std::string>(stream), {}};
    RONDO_CHECK(!items.empty(), "{} is empty", flag);
    return items;
  }
  std::vector<std::int32_t> ids() const {
    std::vector<std::int32_t> ids;
    for (const std::string& item : list()) ids.push_back(read_number<std::int32_t>(flag, item));
    return ids;
  }

  void add_to(std::map<std::string, std::string>& map) const {
    const std::size_t equals = text.find('=');
    RONDO_CHECK(equals != std::string::npos && equals > 0, "{} is '{}': expected NAME=VALUE", flag,
                text);
    map[text.substr(0, equals)] = text.substr(equals + 1);
  }
};

struct Flag {
  std::string_view name;
  void (*set)(TrainOptions& run, const Given& given);
};

void set_optimizer_option(TrainOptions& run, const Given& given) {
  run.optimizer_options[given.flag.substr(2)] = given.text;
}

void set_data(TrainOptions& run, const Given& given) {
  const WeightedData data = read_weighted_data(given.flag, given.text);
  run.job.data = data.path;
  run.job.data_weight = data.weight;
  run.job.rows = {};
  run.job.more_data.clear();
}

#define SETS(assignment) [](TrainOptions& run, const Given& given) { assignment; }

constexpr Flag kFlags[] = {
    {"data", set_data},
    {"more-data", SETS(run.job.more_data.push_back(read_weighted_data(given.flag, given.text)))},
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
    {"optimizer-option", SETS(given.add_to(run.optimizer_options))},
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
#define SETS(assignment)                \
  [](auto& to, const GivenFlag& flag) { \
    const Given given(flag);            \
    assignment;                         \
  }

constexpr SharedFlag<ReadOptions> kReadingFlags[] = {
    {"column", "FIELD=NAME", "Such as question=Frage. May be repeated.",
     SETS(given.add_to(to.columns))},
    {"data-format", "json|csv|tsv|text", "[by the file's name and first line]",
     SETS(to.data_format = read_choice(given.flag, kDataFormatNames, given.text))},
    {"encoding", "NAME", "Of text that is not Unicode, such as windows-1252",
     SETS(to.encoding = given.text)},
    {"document", "paragraph|line|file", "What one is in plain text [paragraph]",
     SETS(to.document = read_choice(given.flag, kDocumentNames, given.text))},
    {"skip-bad-rows", "", "Count them in a warning, and go on",
     SETS(to.skip_bad_rows = given.is_on())},
    {"chat-template", "FILE", "In place of the model's", SETS(to.chat_template = given.text)},
    {"template-arg", "NAME=VALUE", "Such as enable_thinking=false. May be repeated.",
     SETS(given.add_to(to.template_args))},
    {"template-time", "SECONDS", "Since 1970, for a template that writes the date [now]",
     SETS(to.template_time = read_number<std::uint32_t>(given.flag, given.text))},
    {"split-turns", "", "Make a row of each answer, with what comes before it",
     SETS(to.split_turns = given.is_on())},
    {"data-cache", "DIR|off", "Where tokens are kept [~/.cache/rondo/data]",
     SETS(to.use_data_cache = given.text != "off";
          to.data_cache = to.use_data_cache ? given.text : "")},
};

constexpr SharedFlag<TrainOptions> kCheckpointFlags[] = {
    {"eval-fraction", "X", "Hold out this share of the data, to evaluate on",
     SETS(to.eval_fraction = given.number())},
    {"eval-every", "N", "Steps between evaluations [--save-every, or 500]",
     SETS(to.eval_every = given.count())},
    {"save-every", "N", "Steps between checkpoints", SETS(to.save_every = given.count())},
    {"save-minutes", "X", "Also save after so long with no save; 0 for never [30]",
     SETS(to.save_minutes = given.number())},
    {"keep", "N", "Keep only the newest N [those of --save-every, and the newest 2]",
     SETS(to.keep = given.count())},
    {"keep-best", "", "Also keep the one with the lowest evaluation loss",
     SETS(to.keep_best = given.is_on())},
    {"resume", "", "Go on from the newest checkpoint, if there is one",
     SETS(to.resume = given.is_on())},
    {"allow-changes", "", "Resume even with other data, or another --lr and the like",
     SETS(to.allow_changes = given.is_on())},
};

constexpr SharedFlag<JobOptions> kBaseFlags[] = {
    {"adapter", "DIR", "A PEFT LoRA adapter to apply, or to train further",
     SETS(to.adapter = given.text)},
    {"quantize", "none|nf4", "Keep a frozen base's projections in four bits [none]",
     SETS(to.quantize = read_choice(given.flag, kQuantizeNames, given.text))},
    {"map-weights", "DIR", "Keep frozen weights in temporary files there, not in RAM",
     SETS(to.map_weights = given.text)},
};

constexpr SharedFlag<TrainOptions> kTuningFlags[] = {
    {"lora-rank", "N", "Train a new adapter of this rank, on a frozen base",
     SETS(RONDO_CHECK(given.count() > 0,
                      "--lora-rank must be at least 1. For no adapter, leave it out.");
          to.lora.rank = given.count())},
    {"lora-alpha", "X", "Its scale is this over the rank [twice the rank]",
     SETS(to.lora.alpha = given.number())},
    {"lora-dropout", "X", "On its input [0]", SETS(to.lora.dropout = given.number())},
    {"lora-targets", "LIST",
     "Such as q_proj,v_proj, attention, mlp or all [all; attention in a mixture]",
     SETS(to.lora.targets = given.list())},
    {"train-modules", "LIST", "Train these whole beside it, such as embed_tokens,lm_head",
     SETS(to.lora.train_modules = given.list())},
    {"add-tokens", "FILE", "New tokens, one on each line", SETS(to.add_tokens = given.text)},
    {"loss", "cross-entropy|dpo", "With dpo, rows have chosen and rejected [cross-entropy]",
     SETS(to.loss = read_choice(given.flag, kLossNames, given.text))},
    {"beta", "X", "How closely dpo keeps to the reference [0.1]", SETS(to.beta = given.number())},
    {"router-aux-loss-coef", "X", "The weight of a mixture's balancing loss [0]",
     SETS(to.router_aux_loss_coef = given.number())},
};

constexpr SharedFlag<GenerateOptions> kGenerationFlags[] = {
    {"prompt", "TEXT", "A text to continue", SETS(to.prompt = given.text)},
    {"input-ids", "LIST", "Or its tokens, such as 1,2,3", SETS(to.input_ids = given.ids())},
    {"chat", "", "Answer a text as a user's message, through the chat template",
     SETS(to.chat = given.is_on())},
    {"system", "TEXT", "The same, with this system message", SETS(to.system = given.text)},
    {"max-new-tokens", "N", "[256]", SETS(to.max_new_tokens = given.count())},
    {"ignore-eos", "", "Go on past the model's stop tokens", SETS(to.ignore_eos = given.is_on())},
    {"temperature", "X", "0 is greedy [as generation_config.json says, as for the next three]",
     SETS(to.temperature = given.number())},
    {"top-k", "N", "Sample from so many tokens; 0 for all", SETS(to.top_k = given.count())},
    {"top-p", "X", "Sample from the likeliest that add up to this",
     SETS(to.top_p = given.number())},
    {"repetition-penalty", "X", "On tokens that have come up; 1 for none",
     SETS(to.repetition_penalty = given.number())},
};

#undef SETS

}  // namespace

std::span<const SharedFlag<JobOptions>> base_flags() { return kBaseFlags; }

std::span<const SharedFlag<TrainOptions>> tuning_flags() { return kTuningFlags; }

std::span<const SharedFlag<GenerateOptions>> generation_flags() { return kGenerationFlags; }

std::span<const SharedFlag<ReadOptions>> reading_flags() { return kReadingFlags; }

std::span<const SharedFlag<TrainOptions>> checkpoint_flags() { return kCheckpointFlags; }

WeightedData read_weighted_data(const std::string& flag, const std::string& text) {
  const std::size_t colon = text.rfind(':');
  std::error_code error;
  const bool has_weight =
      colon != std::string::npos && colon + 1 < text.size() &&
      text.find_first_not_of("0123456789.-+e", colon + 1) == std::string::npos &&
      !std::filesystem::exists(text, error);
  if (!has_weight) return {text};
  return {text.substr(0, colon), read_number<double>(flag + "'s weight", text.substr(colon + 1))};
}

void set_flag(TrainOptions& options, const std::string& name, const std::string& value,
              GenerateOptions* generation) {
  std::string known;
  const auto set_from = [&](const auto& flags, auto& target) {
    for (const auto& flag : flags) {
      known += fmt::format("{}{}", known.empty() ? "" : ", ", flag.name);
      if (flag.name != name) continue;
      flag.set(target, GivenFlag{"--" + name, value});
      return true;
    }
    return false;
  };
  if (set_from(kFlags, options) || set_from(kReadingFlags, options.job.read) ||
      set_from(kCheckpointFlags, options) || set_from(kBaseFlags, options.job) ||
      set_from(kTuningFlags, options) ||
      (generation != nullptr && set_from(kGenerationFlags, *generation))) {
    return;
  }
  fail("there is no option '{}'. The options are: {}.", name, known);
}

}  // namespace rondo
