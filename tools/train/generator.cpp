#include "rondo/tools/train/generator.h"

#include <fmt/format.h>

#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/core/system.h"
#include "rondo/models/settings.h"
#include "rondo/runtime/device_list.h"
#include "rondo/runtime/workers.h"
#include "rondo/tools/data/json_text.h"
#include "rondo/tools/train/generation_loop.h"
#include "rondo/tools/train/job.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMostNewTokens = 1 << 24;

void check_options(const GenerateOptions& options) {
  const int sources = (options.prompt ? 1 : 0) + (options.input_ids.empty() ? 0 : 1) +
                      (data_of(options.job).empty() ? 0 : 1);
  RONDO_CHECK(sources == 1, "give one of --prompt, --input-ids and --data");
  RONDO_CHECK(options.input_ids.empty() || (!options.chat && options.system.empty()),
              "--input-ids are used as they are, so they do not go with --chat or --system");
  RONDO_CHECK(options.max_new_tokens >= 1 && options.max_new_tokens <= kMostNewTokens,
              "--max-new-tokens must be from 1 to {}", kMostNewTokens);
  RONDO_CHECK(
      options.temperature.value_or(0) >= 0 && std::isfinite(options.temperature.value_or(0)),
      "--temperature must be 0 or more");
  RONDO_CHECK(options.top_k.value_or(0) >= 0, "--top-k must be 0 or more");
  RONDO_CHECK(options.top_p.value_or(1) > 0 && options.top_p.value_or(1) <= 1,
              "--top-p must be above 0, and at most 1");
  RONDO_CHECK(options.repetition_penalty.value_or(1) >= 0.01 &&
                  options.repetition_penalty.value_or(1) <= 100,
              "--repetition-penalty must be from 0.01 to 100, with 1 for none");
  check_job_options(options.job);
  if (!data_of(options.job).empty()) check_exists(data_of(options.job));
}

DataSource source_of(const GenerateOptions& options) {
  DataSource source = test_data_of(options.job);
  if (options.prompt) {
    source.flag = "--prompt";
    source.rows.add_json(fmt::format(R"({{"prompt":{}}})", json_string(*options.prompt)));
  } else if (!options.input_ids.empty()) {
    source.flag = "--input-ids";
    source.rows.add_json(fmt::format(R"({{"input_ids":[{}]}})", fmt::join(options.input_ids, ",")));
  }
  return source;
}

GenerationRules rules_of(const GenerateOptions& options, LanguageModel& model, const Log& log) {
  constexpr double kTransformersTopK = 50;
  Json json = model.files().generation_config();
  if (json.value("top_k", Json()) == -1) json["top_k"] = 0;  // vLLM's way of turning it off
  const Json neutral = {{"min_p", 0},
                        {"num_beams", 1},
                        {"typical_p", 1},
                        {"no_repeat_ngram_size", 0},
                        {"suppress_tokens", Json::array()},
                        {"bad_words_ids", Json::array()}};
  for (const auto& [key, value] : neutral.items()) {
    if (const Json own = json.value(key, value); !own.is_null() && own != value)
      say(log.warning, "generation_config.json has `{}`, which Rondo does not apply", key);
  }
  const Settings given(json, "generation_config.json: ");
  const bool samples = given.flag("do_sample", false) || options.top_k || options.top_p;
  GenerationRules rules{
      options,
      {options.repetition_penalty.value_or(given.positive("repetition_penalty", 1)),
       options.temperature.value_or(samples ? given.number("temperature", 1) : 0),
       options.top_k.value_or(static_cast<std::int64_t>(
           std::min(given.number("top_k", json.contains("top_k") ? 0 : kTransformersTopK), 1e9))),
       options.top_p.value_or(given.positive("top_p", 1))}};
  // Iterating over one number gives that number.
  for (const Json& id : json.value("eos_token_id", Json())) {
    if (!id.is_number_integer()) given.refuse("eos_token_id", "expected token ids");
    rules.stop_ids.insert(id.get<std::int32_t>());
  }
  if (const fs::path file = model.text_folder() / "tokenizer.json"; fs::exists(file))
    rules.tokenizer = Tokenizer::load(file);
  return rules;
}

void announce(const GenerationRules& rules, std::span<const Prompt> prompts,
              const LanguageModel& model, const Log& log) {
  const Sampling& sampling = rules.sampling;
  say(log.info, "sampling: {}{}",
      sampling.temperature == 0
          ? "greedy"
          : fmt::format("temperature {}, top-k {}, top-p {}, seed {}", sampling.temperature,
                        sampling.top_k, sampling.top_p, rules.options.seed),
      sampling.repetition_penalty == 1
          ? ""
          : fmt::format(", repetition penalty {}", sampling.repetition_penalty));
  if (rules.options.prompt && !prompts.front().is_chat)
    say(log.info, "the prompt is continued as it is; --chat has it answered as a user's message");
  if (const auto plain = std::ranges::count(prompts, false, &Prompt::is_chat);
      plain > 0 && !data_of(rules.options.job).empty()) {
    say(log.info, "{} of {} prompts are continued as they are, with no chat template", plain,
        prompts.size());
  }
  const std::int64_t longest = bounds_of(prompts, 1, rules.options.max_new_tokens).cache_rows;
  if (longest > model.config().max_positions) {
    say(log.warning, "a prompt and --max-new-tokens make {} tokens, and the model was made for {}",
        longest, model.config().max_positions);
  }
}

// Null for the host itself, where the weights need no copy.
std::shared_ptr<Device> open_device(RuntimeOptions options,
                                    const std::shared_ptr<ThreadPool>& threads) {
  const DeviceList list = resolve_devices(options.devices);
  if (list.kind == DeviceKind::cpu && options.device_memory == 0) return nullptr;
  options.devices =
      fmt::format("{}:{}", list.kind == DeviceKind::cpu ? "cpu" : "cuda", list.indices.front());
  return open_devices(options, threads, {}).front();
}

struct Fit {
  std::int64_t batch_size;
  DecodingBounds bounds = {};
  std::size_t weight_room = 0;
};

// Halves the batch until it fits.
Fit fit_batches(const GenerateOptions& options, const LanguageModel& model, bool is_loaded,
                std::span<const Prompt> prompts, const Device* device) {
  const JobOptions& job = options.job;
  std::size_t host = available_host_memory();
  if (job.runtime.ram > 0)
    host = std::min(host, job.runtime.ram - std::min(job.runtime.ram, resident_bytes()));
  const std::size_t weights =
      is_loaded || !job.map_weights.empty() ? 0 : model.decoder().weight_bytes();
  RONDO_CHECK(weights <= host,
              "{}: its weights need {} of host memory, and {} is available. Try --quantize nf4, or "
              "--map-weights DIR.",
              job.model, format_bytes(weights), format_bytes(host));
  std::size_t room = host - weights;
  if (device != nullptr)
    room =
        device->kind() == DeviceKind::cpu ? std::min(room, device->capacity()) : device->capacity();

  for (Fit fit{std::min(job.batch_size, std::ssize(prompts))};; fit.batch_size /= 2) {
    const DecodingBounds bounds = bounds_of(prompts, fit.batch_size, options.max_new_tokens);
    if (bounds.cache_rows > INT32_MAX && fit.batch_size > 1) continue;
    const Decoding::Needs needs =
        Decoding::needs(model.decoder(), model.config(), model.dtype(), bounds);
    const std::size_t least =
        needs.cache + needs.activations + (device != nullptr ? needs.weights : 0);
    if (least <= room) return {fit.batch_size, bounds, room - needs.cache - needs.activations};
    RONDO_CHECK(fit.batch_size > 1,
                "the longest prompt and its new tokens need {}, of which {} is their cache, and {} "
                "has {}. Lower --max-new-tokens, shorten the prompt, or allow more memory.",
                format_bytes(least), format_bytes(needs.cache),
                device != nullptr ? device->name() : "the host", format_bytes(room));
  }
}

std::vector<Generation> run_generation(const GenerateOptions& options, const Log& log,
                                       std::shared_ptr<LanguageModel> model) {
  check_options(options);
  const JobOptions& job = options.job;
  const bool is_loaded = model != nullptr;
  const auto threads = std::make_shared<ThreadPool>(job.runtime.threads);
  const ThreadPool::Scope scope(*threads);
  const std::shared_ptr<Device> device = open_device(job.runtime, threads);
  Stop stop(job.should_stop);
  if (!is_loaded) {
    Recipe recipe = recipe_of(job, nullptr);
    recipe.stays_narrow = true;
    model = std::make_shared<LanguageModel>(
        fetch_text_files(job.model, stop, log),
        job.dtype.value_or(resolve_devices(job.runtime.devices).default_dtype()), recipe, log);
    if (!job.map_weights.empty()) model->map_weights(job.map_weights);
  }

  DataOptions data{
      model->text_folder(),           model->config().vocab_size, 0, TrainOn::all, job.read,
      [&] { stop.throw_if_wanted(); }};
  if (!job.read.template_time) data.read.template_time = std::time(nullptr);
  const std::vector<Prompt> prompts =
      read_prompts(source_of(options), data, {options.chat, options.system}, log);
  const GenerationRules rules = rules_of(options, *model, log);
  const Fit fit = fit_batches(options, *model, is_loaded, prompts, device.get());
  if (fit.batch_size < std::min(job.batch_size, std::ssize(prompts)))
    say(log.info, "to fit in memory, the batches have {}", count_of(fit.batch_size, "prompt"));
  if (!is_loaded) {
    const StoredWeights weights =
        model->match_weights(fetch_weights(job.model, model->folder(), stop, log), log);
    model->load(&weights, 0, log);
  }

  Decoding decoding(model->decoder(), model->config(), model->dtype(), device, fit.bounds,
                    fit.weight_room);
  say(log.info, "model: {}, in {} on {}{}", job.model, to_string(model->dtype()),
      device ? device->name() : "the CPU",
      decoding.streamed_bytes() == 0 ? ""
                                     : fmt::format("; {} of its weights go up for each token",
                                                   format_bytes(decoding.streamed_bytes())));
  announce(rules, prompts, *model, log);
  std::vector<Generation> results;
  for (std::span<const Prompt> left = prompts; !left.empty();) {
    const std::span batch = left.first(std::min(fit.batch_size, std::ssize(left)));
    std::ranges::move(generate_batch(decoding, batch, rules, stop), std::back_inserter(results));
    left = left.subspan(batch.size());
  }
  return results;
}

}  // namespace

std::vector<Generation> generate(const GenerateOptions& options, const Log& log) {
  return run_generation(options, log, nullptr);
}

std::vector<Generation> generate(const CausalLm& model, const GenerateOptions& options,
                                 const Log& log) {
  GenerateOptions settled = options;
  adopt(*inside_of(model), settled.job);
  return run_generation(settled, log, inside_of(model));
}

}  // namespace rondo
