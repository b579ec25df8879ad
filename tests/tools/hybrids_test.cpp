// Qwen3.5 as users meet it. reference_test.cpp has its numbers.

#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/models/causal_lm.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/fixture_runs.h"
#include "rondo/tools/train/generator.h"
#include "rondo/tools/train/run_plan.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

fs::path hybrid(const char* name) { return fixtures_dir() / "hybrids" / name; }

using Hybrids = FixtureRuns;

TEST_F(Hybrids, HaveTheSameBitsOnAnyDevicesAndExportWhatTheyTrained) {
  for (const fs::path& base : {hybrid("qwen3_5"), hybrid("qwen3_5_moe")}) {
    Flags flags = {{"micro-batches", "2"}, {"save-dtype", "fp32"}};
    tune(base, flags);
    const std::string expected = bits_of_run(out_);
    flags.insert({{"devices", "cpu:0,1,2"}, {"threads", "3"}, {"device-memory", "6M"}});
    tune(base, flags);
    EXPECT_EQ(bits_of_run(out_), expected) << base;
    flags["eval-data"] = base / "train.jsonl";
    const TrainResult result = tune(base, flags);
    EXPECT_NEAR(loss_of(result.model, {}, base), *result.eval_loss, 1e-6);
  }
}

TEST_F(Hybrids, GivePeftsLossMergedOrNot) {
  for (const fs::path& base : {hybrid("qwen3_5"), hybrid("qwen3_5_moe")}) {
    const double expected =
        read_json_object(base / "expected.json")["runs"]["lora"]["initial_eval_loss"];
    EXPECT_NEAR(loss_of(base, base / "adapter", base), expected, 1e-5);
    EXPECT_NEAR(loss_of(merged(base, base / "adapter", DType::fp32), {}, base), expected, 1e-5);
  }
}

TEST_F(Hybrids, CarryTheVisionTowerAndTheTokenizerUntouched) {
  const fs::path base = hybrid("qwen3_5");
  const ModelCopy::Tensors before = read_tensors(base);
  const fs::path trained = tune(base, {{"save-dtype", "fp32"}, {"save-every", "2"}}).model;
  export_checkpoint({.run = out_, .out = scratch_ / "exported"});
  for (const fs::path& folder :
       {trained, scratch_ / "exported", merged(base, base / "adapter", DType::fp32)}) {
    const ModelCopy::Tensors after = read_tensors(folder);
    ASSERT_EQ(after.size(), before.size()) << folder;
    int carried = 0;
    for (const auto& [name, tensor] : before) {
      ASSERT_TRUE(after.contains(name)) << folder << name;
      if (name.starts_with("model.language_model.")) continue;
      ++carried;
      EXPECT_EQ(after.at(name).dtype(), DType::bf16) << folder << name;
      EXPECT_EQ(floats_of(after.at(name)), floats_of(tensor)) << folder << name;
    }
    EXPECT_GT(carried, 10);
    EXPECT_EQ(read_json_object(folder / "config.json")["vision_config"],
              read_json_object(base / "config.json")["vision_config"]);
    for (const char* file : {"tokenizer.json", "tokenizer_config.json"})
      EXPECT_EQ(read_file(folder / file), read_file(base / file)) << folder << file;
  }
}

TEST_F(Hybrids, GenerateTransformersIdsInABatch) {
  for (const fs::path& base : {hybrid("qwen3_5"), hybrid("qwen3_5_moe")}) {
    const Json greedy = read_json_object(base / "expected.json")["greedy"];
    GenerateOptions options{.job = {.model = base, .batch_size = 3, .runtime = {"cpu"}},
                            .max_new_tokens = 16,
                            .ignore_eos = true};
    for (int row = 0; row < 5; ++row)
      options.job.rows.add_json(
          Json{{"input_ids", greedy[row % 2 == 0 ? "message_ids" : "prompt_ids"]}}.dump());
    const std::vector<Generation> results = generate(options);
    for (int row = 0; row < 5; ++row)
      EXPECT_EQ(Json(results.at(row).ids), greedy[row % 2 == 0 ? "answer_ids" : "new_ids"])
          << base << row;
  }
}

class PackedHybrid : public OnEachDevice {};

TEST_P(PackedHybrid, LeavesARowsLossAloneWhenItsNeighboursChange) {
  const CausalLm model = load_causal_lm(hybrid("qwen3_5"), {.dtype = DType::fp32});
  Pipeline pipeline(Runtime({GetParam() + ":0", 32 << 20}), model.layers());
  const std::vector<std::int32_t> own = {5, 200, 17, 33, 90, 4, 61};
  const auto loss_among = [&](std::int32_t token, std::size_t length) {
    const std::vector<std::int32_t> ids(length, token);
    const std::vector<std::int32_t> labels(length, kIgnoredLabel);
    const std::vector<Row> rows = {{ids, labels}, {own, own}, {ids, labels}};
    const Batch batch = pack(rows, {.pieces = 1});
    return pipeline.evaluate(batch.inputs, batch.labels, model.loss()).get();
  };
  const double expected = loss_among(1, 9);
  EXPECT_EQ(loss_among(250, 9), expected);
  EXPECT_NEAR(loss_among(7, 62), expected, 1e-6 * expected);
}

INSTANTIATE_ON_EACH_DEVICE(PackedHybrid);

TEST_F(Hybrids, TakeMemoryLinearInARowsLength) {
  const ModelCopy copy("../hybrids/qwen3_5");
  copy.patch_config({{"text_config", {{"max_position_embeddings", 1 << 20}}}});
  const auto bytes_at = [&](std::int64_t length) {
    const JobOptions job{.model = copy.path(), .max_length = length, .batch_size = 1};
    return static_cast<double>(plan_run({.train = {.job = job}, .hardware = "4090"}).device_bytes);
  };
  EXPECT_NEAR(bytes_at(7000) / bytes_at(700), 10, 1);
}

TEST_F(Hybrids, NameTheKeyThatIsWrong) {
  for (const auto& [key, value] :
       std::map<std::string, Json>{{"linear_num_key_heads", 3},
                                   {"linear_key_head_dim", 100000},
                                   {"layer_types", Json::array({"linear_attention"})},
                                   {"linear_conv_kernel_dim", 0}}) {
    const ModelCopy copy("../hybrids/qwen3_5");
    copy.patch_config({{"text_config", {{key, value}}}});
    EXPECT_THAT(error_of([&] { load_causal_lm(copy.path()); }), testing::HasSubstr(key));
  }
}

}  // namespace
}  // namespace rondo::test
