// Adapters, frozen bases and mixtures, as users meet them. reference_test.cpp has their numbers.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/core/safetensors.h"
#include "rondo/models/language_model.h"
#include "rondo/models/stored_weights.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/fixture_runs.h"
#include "rondo/tools/train/run_plan.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kWeights = "adapter_model.safetensors";

fs::path family(const char* name) { return fixtures_dir() / "families" / name; }

std::map<std::string, Shape> shapes_in(const fs::path& file) {
  std::map<std::string, Shape> shapes;
  const SafetensorsReader reader = SafetensorsReader::open_file(file);
  for (const StoredTensor& tensor : reader.tensors()) shapes[tensor.name] = tensor.shape;
  return shapes;
}

using Lora = FixtureRuns;

TEST_F(Lora, GivesPeftsLossMergedOrNot) {
  std::vector<std::tuple<fs::path, fs::path, double>> cases;
  const Json unusual = read_json_object(fixtures_dir() / "adapters/expected.json");
  for (const auto& [name, entry] : unusual.items()) {
    cases.emplace_back(fixtures_dir() / entry["base"].get<std::string>(),
                       fixtures_dir() / "adapters" / name, entry["eval_loss"]);
  }
  for (const fs::path& base :
       {family("llama2"), family("yi"), family("qwen3_mixed"), family("gpt_oss_idle"),
        shared_dir() / "reference/llama", shared_dir() / "reference/gpt_oss_mxfp4"}) {
    if (!fs::exists(base)) continue;
    cases.emplace_back(
        base, base / "adapter",
        read_json_object(base / "expected.json")["runs"]["lora"]["initial_eval_loss"]);
  }
  for (const auto& [base, adapter, expected] : cases) {
    EXPECT_NEAR(loss_of(base, adapter, base), expected, 1e-5) << adapter;
    EXPECT_NEAR(loss_of(merged(base, adapter, DType::fp32), {}, base), expected, 1e-5) << adapter;
  }
  EXPECT_EQ(warnings_, "");
}

TEST_F(Lora, MergingChangesOnlyWhatIsAdapted) {
  for (const fs::path& base : {family("mistral"), shared_dir() / "reference/gpt_oss_mxfp4"}) {
    if (!fs::exists(base)) continue;
    const fs::path result = merged(base, base / "adapter", {});
    const auto adapted = shapes_in(base / "adapter" / kWeights);
    const ModelCopy::Tensors after = read_tensors(result);
    const ModelCopy::Tensors before = read_tensors(base);
    ASSERT_EQ(after.size(), before.size());
    for (const auto& [name, tensor] : before) {
      ASSERT_EQ(after.at(name).dtype(), tensor.dtype());
      const bool is_same = tensor.dtype() == DType::uint8
                               ? std::ranges::equal(tensor.elements<std::uint8_t>(),
                                                    after.at(name).elements<std::uint8_t>())
                               : floats_of(tensor) == floats_of(after.at(name));
      const std::string a =
          "base_model.model." + name.substr(0, name.rfind('.')) + ".lora_A.weight";
      EXPECT_NE(is_same, name.ends_with(".weight") && adapted.contains(a)) << name;
    }
    EXPECT_EQ(read_json_object(result / "config.json").value("quantization_config", Json()),
              read_json_object(base / "config.json").value("quantization_config", Json()));
    EXPECT_EQ(read_file(result / "tokenizer.json"), read_file(base / "tokenizer.json"));
  }
}

TEST_F(Lora, MergesIntoExpertsThatAreStoredOneByOneOrInMxfp4) {
  SKIP_WITHOUT(shared_dir() / "reference");
  for (const char* name : {"qwen3_moe", "gpt_oss_mxfp4"}) {
    const fs::path base = shared_dir() / "reference" / name;
    const TrainResult result = tune(
        base, {{"lora-rank", "2"}, {"lora-targets", "mlp"}, {"eval-data", base / "train.jsonl"}});
    EXPECT_GT(std::abs(*result.eval_loss - *result.initial_eval_loss), 1e-2);
    EXPECT_NEAR(loss_of(merged(base, result.model, DType::fp32), {}, base), *result.eval_loss,
                1e-5);
  }
}

TEST_F(Lora, WritesTheTensorsThatPeftDoesAndStartsAsTheBase) {
  const std::pair<const char*, Flags> cases[] = {
      {"llama2", {}},
      {"yi", {{"lora-targets", "q_proj,v_proj, up_proj"}, {"train-modules", "lm_head,norm"}}},
      {"qwen3_mixed", {{"lora-targets", "all"}}},
      {"gpt_oss_idle", {{"lora-targets", "o_proj,gate_up_proj,down_proj"}}}};
  for (auto [name, flags] : cases) {
    const fs::path base = family(name);
    flags.insert({{"lora-rank", "3"}, {"eval-data", base / "train.jsonl"}});
    const TrainResult result = tune(base, flags);
    EXPECT_EQ(result.model, out_ / "adapter");
    EXPECT_EQ(shapes_in(result.model / kWeights), shapes_in(base / "adapter" / kWeights)) << name;
    EXPECT_NEAR(*result.initial_eval_loss, read_json_object(base / "expected.json")["eval_loss"],
                1e-5);
    EXPECT_GT(std::abs(*result.eval_loss - *result.initial_eval_loss), 1e-3);
    EXPECT_EQ(loss_of(base, result.model, base), *result.eval_loss) << name;
  }
  tune(family("qwen3_mixed"), {{"lora-rank", "3"}});
  for (const auto& [name, shape] : shapes_in(out_ / "adapter" / kWeights))
    EXPECT_THAT(name, HasSubstr("self_attn"));
}

TEST_F(Lora, TrainsATiedMatrixOnceAndSavesItForBothUses) {
  const fs::path base = fixtures_dir() / "models/qwen3_yarn";
  const TrainResult result =
      tune(base,
           {{"lora-rank", "2"}, {"train-modules", "lm_head"}, {"eval-data", base / "train.jsonl"}});
  const auto file = SafetensorsReader::open_file(result.model / kWeights);
  EXPECT_TRUE(are_equal(file, *file.find("base_model.model.lm_head.weight"),
                        *file.find("base_model.model.model.embed_tokens.weight")));
  const fs::path model = merged(base, result.model, DType::fp32);
  EXPECT_EQ(read_json_object(model / "config.json")["tie_word_embeddings"], true);
  EXPECT_NEAR(loss_of(model, {}, base), *result.eval_loss, 1e-5);
}

TEST_F(Lora, HasTheSameBitsAfterAStopOnOtherDevicesAndWithMappedWeights) {
  const auto bits = [&](const fs::path& adapter) {
    std::string course = read_file(adapter / kWeights);
    for (const Json& line : read_json_lines(out_ / "metrics.jsonl")) course += line["loss"].dump();
    return std::hash<std::string>()(course);
  };
  for (auto [name, flags] : std::vector<std::pair<const char*, Flags>>{
           {"qwen3_mixed", {{"quantize", "nf4"}, {"router-aux-loss-coef", "0.1"}}},
           {"gpt_oss_idle",
            {{"update", "async"}, {"dtype", "bf16"}, {"router-aux-loss-coef", "0.1"}}},
           {"mistral",
            {{"train-modules", "embed_tokens"}, {"dtype", "fp16"}, {"loss-scale", "64"}}}}) {
    flags.insert({{"lora-rank", "2"},
                  {"lora-targets", "all"},
                  {"steps", "6"},
                  {"micro-batches", "3"},
                  {"resume", "true"}});
    const std::size_t without_dropout = bits(tune(family(name), flags).model);
    flags["lora-dropout"] = "0.2";
    const std::size_t expected = bits(tune(family(name), flags).model);
    EXPECT_NE(expected, without_dropout);

    EXPECT_EQ(tune_until(2, family(name), flags).model, out_ / "adapter.stopped");
    flags.insert(
        {{"devices", "cpu:0,1,2"}, {"device-memory", "1M"}, {"map-weights", fs::current_path()}});
    const TrainResult result = train(options_for(family(name), flags));
    EXPECT_GE(result.resumed_from, 2);
    EXPECT_EQ(bits(result.model), expected) << name;
    export_checkpoint({.run = out_, .out = scratch_ / name});
    EXPECT_EQ(bits(scratch_ / name), expected) << name;
    EXPECT_EQ(shapes_in(result.checkpoint / "model.safetensors").size(),
              shapes_in(result.model / kWeights).size());

    flags["lora-alpha"] = "9";
    EXPECT_THAT(
        error_of([&, name = name, &flags = flags] { train(options_for(family(name), flags)); }),
        HasSubstr("lora_alpha was 4, and is 9"));
  }
}

TEST_F(Lora, OnNf4ComputesWithTheValuesThatItReadsBack) {
  for (const char* name : {"qwen3_mixed", "gpt_oss_idle"}) {
    const fs::path base = family(name);
    load_causal_lm(base, {.dtype = DType::fp32, .trainable = false, .quantize = Quantize::nf4})
        .save(scratch_ / "expanded", DType::fp32);
    Flags flags = {{"adapter", base / "adapter"}, {"data", base / "train.jsonl"}};
    const double plain = tune(base, flags).loss;
    const double expanded = tune(scratch_ / "expanded", flags).loss;
    flags["quantize"] = "nf4";
    EXPECT_EQ(tune(base, flags).loss, expanded) << name;
    EXPECT_NE(expanded, plain);
  }
}

TEST_F(Lora, RefusesWhatDoesNotFitAndSaysWhy) {
  const fs::path base = family("llama2");
  const auto refusal = [&](const fs::path& model, const Flags& flags) {
    std::string message = error_of([&] { tune(model, flags); });
    EXPECT_FALSE(fs::exists(out_));
    return message;
  };
  const std::pair<Flags, const char*> cases[] = {
      {{{"lora-rank", "2"}, {"lora-targets", "query"}}, "'query', which is no projection"},
      {{{"lora-rank", "2"}, {"lora-targets", "lm_head"}}, "--train-modules lm_head"},
      {{{"lora-rank", "2"}, {"train-modules", "head"}}, "'head', which is no module"},
      {{{"lora-rank", "2"}, {"lora-dropout", "1"}}, "--lora-dropout"},
      {{{"lora-rank", "-1"}}, "--lora-rank must"},
      {{{"lora-alpha", "2"}}, "need --lora-rank"},
      {{{"quantize", "nf4"}}, "needs --lora-rank"},
      {{{"router-aux-loss-coef", "1"}}, "is none"},
      {{{"adapter", base}}, "Look for the adapter in"},
      {{{"adapter", base / "absent"}}, "is no folder with an adapter_config.json"},
      {{{"adapter", base / "adapter"}, {"lora-rank", "4"}}, "whose `r` is 3"},
      {{{"adapter", family("mistral") / "adapter"}, {"lora-targets", "k_proj"}},
       "--lora-targets does not agree"},
      {{{"adapter", family("yi") / "adapter"}}, "for another base model"},
      {{{"adapter", family("qwen3_mixed") / "adapter"}}, "for another base model"}};
  for (const auto& [flags, cause] : cases) EXPECT_THAT(refusal(base, flags), HasSubstr(cause));
  EXPECT_THAT(refusal(family("qwen3_mixed"), {{"lora-rank", "2"}, {"lora-targets", "up_proj"}}),
              HasSubstr("both or neither"));
  EXPECT_THAT(refusal(base / "adapter", {{"data", base / "train.jsonl"}}),
              HasSubstr("Give that to --adapter"));
  EXPECT_THAT(error_of([&] {
                merge_adapter({base, base / "adapter", base, {}, true});
              }),
              HasSubstr("is being merged"));

  const fs::path copy = scratch_ / "adapter";
  fs::copy(base / "adapter", copy);
  for (const auto& [key, value] :
       Json::parse(R"({"peft_type": "IA3", "use_dora": true, "bias": "all",
      "init_lora_weights": "pissa", "r": 0, "target_modules": "(", "modules_to_save": "norm"})")
           .get<std::map<std::string, Json>>()) {
    Json config = read_json_object(base / "adapter/adapter_config.json");
    config[key] = value;
    write_file(copy / "adapter_config.json", config.dump());
    EXPECT_THAT(refusal(base, {{"adapter", copy}}), HasSubstr("adapter_config.json: " + key));
  }
  fs::copy(base / "adapter", copy,
           fs::copy_options::overwrite_existing | fs::copy_options::recursive);
  std::string bytes = read_file(copy / kWeights);
  write_file(copy / kWeights, bytes.replace(bytes.find("v_proj.lora_B"), 1, "w"));
  EXPECT_THAT(refusal(base, {{"adapter", copy}}),
              AllOf(HasSubstr("w_proj.lora_B"), HasSubstr("renamed")));
}

TEST_F(Lora, TokenizesWithItsAdapterAsItWasTrained) {
  const fs::path rows = scratch_ / "train.jsonl";
  write_file(
      rows,
      R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
{"text": "a</s>b <s>c"})");
  const fs::path model = family("mistral");
  const TrainResult result =
      tune(model, {{"data", rows}, {"lora-rank", "4"}, {"lr", "0"}, {"train-modules", "norm"}});
  const double expected = loss_of(model, {}, scratch_.path());
  EXPECT_NEAR(loss_of(model, result.model, scratch_.path()), expected, 1e-5);

  fs::remove(result.model / "tokenizer_config.json");
  EXPECT_NEAR(loss_of(merged(model, result.model, {}), {}, scratch_.path()), expected, 1e-5);
  EXPECT_NO_THROW(train(options_for(
      model,
      {{"adapter", result.model}, {"train-modules", "norm"}, {"out", scratch_ / "further"}})));
}

TEST_F(Lora, NeverWritesOverAnAdapterThatItReadsOrBesideOne) {
  const fs::path model = family("llama2");
  const fs::path adapter = tune(model, {{"lora-rank", "4"}, {"save-every", "4"}}).model;
  const auto refuses = [](const char* cause) {
    return testing::ThrowsMessage<InputError>(HasSubstr(cause));
  };
  EXPECT_THAT(
      [&] {
        train(options_for(model, {{"adapter", adapter}, {"overwrite", "true"}}));
      },
      refuses("its own --adapter"));
  EXPECT_THAT(
      [&] {
        merge_adapter({model, model / "adapter", adapter, {}, true});
      },
      refuses("holds an adapter"));
  EXPECT_THAT([&] { loss_of(model, out_ / "checkpoints/step-4", model); }, refuses("rondo export"));
  EXPECT_THAT([&] { loss_of(out_ / "checkpoints/step-4", {}, model); }, refuses("rondo export"));
  fs::rename(adapter, scratch_ / "new.partial");
  EXPECT_THAT(
      [&] {
        merge_adapter({model, scratch_ / "new.partial", scratch_ / "new"});
      },
      refuses("is being merged"));
  EXPECT_THAT(
      [&] {
        tune(model, {{"lora-rank", "4"}, {"train-modules", "layers"}});
      },
      refuses("has no LoRA"));
}

TEST_F(Lora, ReadsPythonsPatternsAndAnUndeclaredDtype) {
  const ModelCopy model("../families/llama2");
  fs::copy(family("llama2") / "adapter", model.path() / "adapter");
  const auto load = [&] {
    return load_causal_lm(model.path(),
                          {.dtype = DType::fp32, .adapter = model.path() / "adapter"});
  };
  const std::size_t narrow = inside_of(load())->decoder().weight_bytes();
  model.patch_config({{"dtype", nullptr}, {"torch_dtype", nullptr}});
  Json config = read_json_object(model.path() / "adapter/adapter_config.json");
  config["target_modules"] = R"([\w.]+\.\w+_proj)";
  write_file(model.path() / "adapter/adapter_config.json", config.dump());
  EXPECT_EQ(inside_of(load())->decoder().weight_bytes(), narrow);
}

TEST_F(Lora, WarnsThatAFrozenHeadMayNotLearnANewStopToken) {
  const ModelCopy model("qwen3_yarn");
  write_file(model.path() / "generation_config.json", R"({"eos_token_id": 293})");
  write_file(model.path() / "train.jsonl", R"({"question": "one", "answer": "two"})");
  tune(model.path(), {{"lora-rank", "2"}, {"train-modules", "lm_head"}});
  EXPECT_THAT(warnings_, Not(HasSubstr("frozen head")));
  tune(model.path(), {{"lora-rank", "2"}});
  EXPECT_THAT(warnings_, HasSubstr("frozen head"));
  EXPECT_EQ(read_json_object(merged(model.path(), out_ / "adapter", {}) /
                             "generation_config.json")["eos_token_id"],
            Json({293, 295}));
}

TEST_F(Lora, ResumesTheCheckpointOfFormatOne) {
  const fs::path runs = fixtures_dir() / "runs";
  fs::copy(runs / "v1_lora_nf4", out_, fs::copy_options::recursive);
  const Outcome outcome =
      run_rondo({"train", "--config", runs / "v1_lora_nf4/run.json", "--model", runs / "model",
                 "--data", runs / "rows.jsonl", "--out", out_, "--resume", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["resumed_from"], 7);
  EXPECT_NEAR(Json::parse(outcome.out)["loss"],
              read_json_lines(runs / "v1_lora_nf4/metrics.jsonl").back()["loss"], 1e-4);
}

using Mixtures = Lora;

TEST_F(Mixtures, HaveTheSameBitsOnAnyDevicesAndExportWhatTheyTrained) {
  for (const fs::path& base :
       {family("qwen3_mixed"), family("gpt_oss_idle"), shared_dir() / "reference/gpt_oss_mxfp4"}) {
    if (!fs::exists(base)) continue;
    Flags flags = {
        {"micro-batches", "4"}, {"save-dtype", "fp32"}, {"eval-data", base / "train.jsonl"}};
    const TrainResult result = tune(base, flags);
    EXPECT_EQ(evaluate({.model = result.model,
                        .data = base / "train.jsonl",
                        .batch_size = 4,
                        .micro_batches = 4,
                        .runtime = {"cpu"}})
                  .loss,
              *result.eval_loss);
    flags.erase("eval-data");
    tune(base, flags);
    const std::string expected = bits_of_run(out_);
    flags.insert({{"devices", "cpu:0,1,2"}, {"threads", "3"}, {"device-memory", "2M"}});
    tune(base, flags);
    EXPECT_EQ(bits_of_run(out_), expected) << base;
  }
}

TEST_F(Mixtures, RouteTiedScoresAlikeWhenRecomputedAndGiveIdleExpertsNoGradient) {
  const CausalLm model = load_causal_lm(family("qwen3_mixed"), {.dtype = DType::fp32});
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (name.ends_with("mlp.gate.weight"))
      parameter.write(Tensor::zeros(parameter.shape(), DType::fp32));
  }
  const std::vector<std::int32_t> ids = {5, 9, 200, 7, 1};
  const Batch batch = pack(std::vector{Row{ids, ids}});
  std::map<std::string, std::vector<float>> kept;
  for (const char* plan : {"FB 1-7", "F 1-6, FB 7, B 1-6"}) {
    Pipeline(Runtime({"cpu", 4 << 20}), model.layers(), {.run = {.plan = parse_plan(plan)}})
        .forward_backward(batch.inputs, batch.labels, model.loss())
        .get();
    for (const auto& [name, parameter] : model.named_parameters()) {
      const std::vector<float> gradient = floats_of(parameter.gradient());
      EXPECT_EQ(kept.emplace(name, gradient).first->second, gradient) << name;
      const std::optional<StackedPlace> place = stacked_place_of(name);
      const bool is_idle = place && place->index >= (place->is_down ? 3 : 6);
      EXPECT_EQ(std::ranges::count(gradient, 0) == std::ssize(gradient), is_idle) << name;
    }
  }
}

TEST_F(Mixtures, LoadExpertsStackedOrOneByOneAndNameOneThatIsMissing) {
  const ModelCopy copy("../families/qwen3_mixed");
  load_causal_lm(family("qwen3_mixed")).save(copy.path());
  EXPECT_EQ(loss_of(copy.path(), {}, copy.path()), loss_of(family("qwen3_mixed"), {}, copy.path()));
  const std::string name = "model.layers.2.mlp.experts.4.up_proj.weight";
  copy.change_weights([&](ModelCopy::Tensors& tensors) { EXPECT_EQ(tensors.erase(name), 1U); });
  EXPECT_THAT(error_of([&] { load_causal_lm(copy.path()); }), HasSubstr("lack " + name));
}

TEST(FrozenBase, TrainsOnTheCpuInTheMemoryThatIsForecast) {
  const ModelCopy model("qwen3_yarn");
  model.patch_config({{"intermediate_size", 2048}, {"num_hidden_layers", 4}});
  const Outcome outcome = run_rondo({"bench", "--model", model.path(), "--devices", "cpu",
                                     "--lora-rank", "2", "--batch-size", "16", "--max-length",
                                     "128", "--steps", "1", "--warmup", "2", "--json"});
  const Json result = Json::parse(outcome.out);
  EXPECT_NEAR(result["host_bytes"].get<double>() / result["predicted_host_bytes"].get<double>(), 1,
              0.1)
      << result;
}

TEST(FrozenBase, TakesTwoBytesAParameterOrHalfOfOne) {
  const fs::path configs = shared_dir() / "reference/configs";
  SKIP_WITHOUT(configs);
  const auto plan = [&](const char* model, const Flags& flags) {
    PlanOptions options{.train = {.job = {.model = configs / model, .max_length = 2048}},
                        .hardware = "1x4090"};
    for (const auto& [name, value] : flags) set_flag(options.train, name, value);
    return plan_run(options);
  };
  const RunPlan largest =
      plan("Qwen3-235B-A22B", {{"lora-rank", "16"}, {"quantize", "nf4"}, {"ram", "160000000000"}});
  EXPECT_TRUE(largest.fits) << largest.text;
  EXPECT_TRUE(plan("Qwen3-32B", {{"ram", "512000000000"}}).fits);
  // Beside the weights there are the program, and the activations of 16 tokens.
  for (const auto& [model, flags, bytes] : std::vector<std::tuple<const char*, Flags, double>>{
           {"Qwen3-30B-A3B", {{"dtype", "fp32"}}, 2},
           {"Qwen3-30B-A3B", {{"quantize", "nf4"}}, 0.5166 + 1.5 * 0.622 / 30.5},
           {"gpt-oss-20b", {}, 17.0 / 32 + 1.47 * 1.8 / 20.9}}) {
    Flags all = {{"lora-rank", "1"}, {"max-length", "16"}, {"batch-size", "1"}, {"ram", "100G"}};
    all.insert(flags.begin(), flags.end());
    const RunPlan found = plan(model, all);
    EXPECT_NEAR(static_cast<double>(found.host_bytes),
                bytes * static_cast<double>(found.parameters) + 1e9, 1e9)
        << found.text;
  }
}

}  // namespace
}  // namespace rondo::test
